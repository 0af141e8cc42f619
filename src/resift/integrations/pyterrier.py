"""A PyTerrier transformer."""

from typing import Any

import numpy as np
import pandas as pd
import pyterrier as pt

from resift.hashing import hash_text
from resift.hits import warn_truncated
from resift.integrations.adapter import get_rerank_arguments, refresh_reranker, uses_first_stage
from resift.models.options import DEFAULT_MODEL


class ResiftReranker(pt.Transformer):
    """Returns each query's `top_k` best rows, sorted, with new `score` and `rank` columns.

    The score is the logit: measures compare scores in float32, where the sigmoids of high logits tie.
    `options` are keyword arguments of `resift.Reranker`. `cascade` uses the model's calibrated cascade.
    `instruction` is for a model whose prompt has a slot for one.
    `depth`, `fuse_weight` and `min_score` are those of `Reranker.rerank`, with the retriever's scores.
    """

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        text_field: str = "text",
        options: dict[str, Any] | None = None,
        top_k: int | None = None,
        cascade: bool | None = None,
        instruction: str | None = None,
        depth: int | None = None,
        fuse_weight: float | None = None,
        min_score: float | None = None,
    ) -> None:
        self.model = model
        self.text_field = text_field
        self.options = options or {}
        self.top_k = top_k
        self.cascade = cascade
        self.instruction = instruction
        self.depth = depth
        self.fuse_weight = fuse_weight
        self.min_score = min_score
        self._reranker = refresh_reranker(None, model, self.options, instruction)

    def __repr__(self) -> str:
        """PyTerrier names the rows and saved runs of an experiment by this."""
        settings = "" if self.top_k is None else f", top_k={self.top_k}, cascade={bool(self.cascade)}"
        overrides = {"depth": self.depth, "fuse_weight": self.fuse_weight, "min_score": self.min_score}
        settings += "".join(f", {name}={value}" for name, value in overrides.items() if value is not None)
        instruction = self.instruction or self.options.get("instruction")
        # A hash, because the text could be too long for a file name, or contain a slash.
        suffix = f", instruction={hash_text(instruction)}" if instruction else ""
        return f"ResiftReranker({self.model!r}{settings}{suffix})"

    def transform(self, inp: pd.DataFrame) -> pd.DataFrame:
        pt.validate.result_frame(inp, extra_columns=["query", self.text_field], context=self)
        query_rows = inp.groupby(["qid", "query"], sort=False, dropna=False).indices
        texts = inp[self.text_field].astype(object).fillna("").to_numpy()
        self._reranker = refresh_reranker(self._reranker, self.model, self.options, self.instruction)
        arguments = get_rerank_arguments(self)
        has_scores = "score" in inp and uses_first_stage(self._reranker, arguments)
        queries = (
            (query, texts[rows], inp["score"].iloc[rows].tolist() if has_scores else None)
            for (_, query), rows in query_rows.items()
        )
        rankings = self._reranker.rerank_many(queries, self.top_k, **arguments)
        row_hits = {
            rows[hit.index]: hit
            for rows, hits in zip(query_rows.values(), rankings, strict=True)
            for hit in hits
        }
        warn_truncated(sum(hit.truncated for hit in row_hits.values()))
        scores = np.array([hit.logit for hit in row_hits.values()], np.float64)
        return pt.model.add_ranks(inp.iloc[list(row_hits)].assign(score=scores).reset_index(drop=True))
