"""Run an ONNX export with onnxruntime and tokenizers alone: python with_onnx.py FOLDER TEXT..."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers


class Model:
    def __init__(self, folder):
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
        self.labels = json.loads(Path(folder, "config.json").read_text("utf-8"))["id2label"]
        tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0

    def logits(self, ids, mask, types):
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        feed = {each.name: np.array(given[each.name]) for each in self.session.get_inputs()}
        return self.session.run(None, feed)[0]

    def classify(self, texts):
        rows = self.tokenizer.encode_batch([text.strip() for text in texts])
        fields = ([getattr(row, name) for row in rows] for name in ("ids", "attention_mask", "type_ids"))
        return [self.labels[str(best)] for best in self.logits(*fields).argmax(-1)]

    def tag(self, text):
        """For a sentence that fits the model, in a script with spaces. A word has its first token's tag."""
        words = re.findall(r"[^\W_]+|\S", text)
        spaced = [words[0], *(" " + word for word in words[1:])]
        pieces = [self.tokenizer.encode(word, add_special_tokens=False).ids for word in spaced]
        around = self.tokenizer.encode("").ids  # the start and the end token, if the model has them
        ids = around[:1] + sum(pieces, []) + around[1:]
        best = self.logits([ids], [[1] * len(ids)], [[0] * len(ids)])[0].argmax(-1)
        starts = np.cumsum([len(around[:1]), *map(len, pieces[:-1])])
        return [(word, self.labels[str(best[start])]) for word, start in zip(words, starts, strict=True)]


if __name__ == "__main__":
    print(Model(sys.argv[1]).classify(sys.argv[2:]))
