"""A stock model's body run on packed rows, for the objectives that label texts or pool them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_lm.data.batches import Batch, collate, to_device
from ignite_lm.engine.objectives import packing
from ignite_lm.engine.objectives.base import Objective, StepSettings
from ignite_lm.engine.objectives.shapes import Shapes
from ignite_lm.models.patches import probe, varlen


class Encoder(Objective):
    prepares_ahead = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._shapes: Shapes | None = None
        self._token_multiple, self._first_position = 1, packing.first_position(model)
        self.packs = self.attends_by_boundaries = self._causal = False
        self._no_cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}

    def _probed(self, inputs: Batch) -> Tensor:
        """What must be the same for a padded batch and for that batch with its packed rows."""
        raise NotImplementedError

    def _try_packing(self, length: int) -> None:
        """For texts of up to `length` tokens. A decoder's masks are causal, which only trying tells."""
        texts, pad = (
            probe.texts(self.model, length),
            getattr(self.model.config.get_text_config(), "pad_token_id", 0),
        )
        self._probe_batch = padded = collate([{"input_ids": ids} for ids in texts], pad or 0)
        self._probe_shapes = packing.one_row(texts)
        packed = padded | self._packed(padded, self._probe_shapes)
        if not packing.may_pack(self.model, length):
            return
        for causal in (False, True):
            self._causal = causal
            self.packs = self.even_parts = probe.agrees(
                self,
                lambda: self._probed(padded),
                lambda: self._probed(packed),
                lambda: self._probed(packing.mixed(packed)),
            )
            if self.packs:
                return

    def configure_step(self, settings: StepSettings) -> None:
        self._shapes, self._token_multiple = settings.shapes, settings.token_multiple
        if self.packs and settings.shapes:
            self.attends_by_boundaries = True
            self.attends_by_boundaries = varlen.suits(
                self._keeps_to_boundaries, settings.device, settings.dtype
            )

    def _keeps_to_boundaries(self) -> bool:
        padded, device = self._probe_batch, self.model.device
        packed = to_device(padded | self._packed(padded, self._probe_shapes), device)
        return probe.agrees(
            self, lambda: self._probed(to_device(padded, device)), lambda: self._probed(packed)
        )

    def _packed(self, batch: Batch, shapes: Shapes | None) -> Batch:
        """`places` [texts, length] says where each token of the batch lies in the flattened rows."""
        with_types = batch | {"labels": batch.get("token_type_ids", batch["input_ids"])}
        # As one text is, whose shapes are few.
        is_short = batch["input_ids"].numel() < 2 * self._token_multiple
        packed = packing.pack_tightly(with_types, shapes, 1 if is_short else self._token_multiple)
        segments, positions = packed["segments"].numpy(), packed["position_ids"].numpy()
        places = np.zeros(batch["input_ids"].shape, np.int64)
        places[segments[segments >= 0], positions[segments >= 0]] = np.flatnonzero(segments >= 0)
        types = {"packed_types": packed["labels"].clamp(min=0)} if "token_type_ids" in batch else {}
        bounds = {"boundaries": packing.boundaries(packed["segments"])} if self.attends_by_boundaries else {}
        return (
            types
            | bounds
            | {
                "packed_ids": packed["input_ids"],
                "segments": packed["segments"],
                "position_ids": packed["position_ids"] + self._first_position,
                "places": torch.from_numpy(places),
            }
        )

    def _masks(self, segments: Tensor) -> Any:
        """A model with windows takes a mask for each kind of layer."""
        mask, config = packing.attention_mask(segments, segments, self._causal), self.model.config
        if "sliding_attention" not in (getattr(config, "layer_types", None) or ()):
            return mask
        places = torch.arange(segments.shape[1], device=segments.device)
        near = (places[:, None] - places).abs() <= config.sliding_window - self._causal
        return {"full_attention": mask, "sliding_attention": mask & near}

    def _body_inputs(self, inputs: Batch) -> dict[str, Any]:
        """The arguments of the body's forward, for the packed rows."""
        types = {"token_type_ids": inputs["packed_types"]} if "packed_types" in inputs else {}
        own = {"input_ids": inputs["packed_ids"], "position_ids": inputs["position_ids"]}
        own |= {varlen.BOUNDARIES: inputs["boundaries"]} if "boundaries" in inputs else {}
        return own | types | self._no_cache | {"attention_mask": self._masks(inputs["segments"])}
