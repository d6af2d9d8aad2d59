"""All that leans on the private parts of transformers and torch, and all changes to a stock model.

Each patch is checked before it is used, and otherwise leaves the stock path in place. A new release of
those libraries can so cost speed, but not correctness. Parameters, configs and exports are never changed.

A gain is the extra time that a default model's forward and backward pass takes without it, on two CPU cores.
"""
