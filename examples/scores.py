"""A reward for `reinforce`, and a metric for any workload that generates."""


def brief(completions):
    return [-abs(len(text.split()) - 12) for text in completions]


def same_start(completions, references):
    return [text[:10] == own[0][:10] for text, own in zip(completions, references, strict=True)]
