"""Every setting, declared once, and how preset, file and options resolve into them."""
