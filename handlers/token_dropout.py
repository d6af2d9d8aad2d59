"""A batch transform: swap a fraction of the input tokens for the unknown or padding token. Labels stay.

--handler handlers/token_dropout.py,share=0.1
"""

import numpy as np
import torch

from ignite_lm import Run


def attach(run: Run, share: float = 0.05) -> None:
    tokenizer = run.tokenizer
    blank = next(id_ for id_ in (tokenizer.unk_token_id, tokenizer.pad_token_id, 0) if id_ is not None)
    special = torch.tensor(tokenizer.all_special_ids)

    def drop(batch: dict) -> None:
        for ids, mask, index in zip(batch["input_ids"], batch["attention_mask"], batch["index"], strict=True):
            # Seeded by the example's place in the run, so the same tokens go on any number of ranks.
            rng = np.random.default_rng([run.config.seed, run.trainer.state.epoch, int(index)])
            dropped = torch.from_numpy(rng.random(len(ids)) < share)
            ids[dropped & mask.bool() & ~torch.isin(ids, special)] = blank

    run.add_batch_transform(drop)
