"""A reward for `reinforce`, and a metric for any workload that generates."""


def brief(completions):
    return [-abs(len(text.split()) - 12) for text in completions]


def shared_words(completions, references):
    pairs = zip(completions, references, strict=True)
    return [len(set(text.split()) & set(own[0].split())) for text, own in pairs]
