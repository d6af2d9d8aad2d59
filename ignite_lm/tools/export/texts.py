"""Text to try an export on."""

from ignite_lm.data.cache import Cache
from ignite_lm.data.files.sample import sample_files

# What tokenizers and their ports disagree on.
AWKWARD = (
    "It's 12:45 o'clock, and we'd sold 1234567 of them for $3.50 each. THEY'RE gone, I'm told.",
    "two  spaces,   three, and a\ttab \n\n  an indent\nend.\n\nNext  ",
    "(brackets) \"quotes\" 'single' snake_case CamelCase x1y22z333 --flag a/b.c?d=e&f",
    "Naïve café in São Paulo. Привет, мир! Γειά σου. नमस्ते दुनिया สวัสดี",
    "今天天气很好，我们去公园。こんにちは世界 안녕하세요 😀 👍🏽 ½ ٣",
    " <unk> @-@ 1 @,@ 000 . \n = = A heading = = \n",
)


def built_in(cache: Cache) -> list[str]:
    sample = sample_files("text", cache)["train"][0].read_text(encoding="utf-8")
    return [*AWKWARD, *filter(str.strip, sample.splitlines()[:200])]
