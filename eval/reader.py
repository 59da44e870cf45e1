"""flan-t5 as a reader, fast enough to answer thousands of prompts on a CPU."""

import re
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput

from weaver.engines.protocol import Messages
from weaver.formats.turns import text_of

MAX_TOKENS = 16
_LABEL = re.compile(r"^\[\d{6}\] ", re.MULTILINE)
"""flan-t5 cannot cite, and may give a label as its answer. No arm shows it any."""


class Reader:
    """It has no chat template, so it gets the messages' texts. No prompt is truncated."""

    def __init__(self, model: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model, model_max_length=10**9)
        self.network: Any = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32).eval()
        for block in self.network.encoder.block:  # within 0.001 of T5's own, and far sooner
            block.layer[-1].DenseReluDense.act = torch.nn.GELU()

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def answer(self, prompts: list[Messages]) -> list[str]:
        """Read each prompt alone, and write the answers in one batch."""
        texts = ("\n\n".join(map(text_of, messages)) for messages in prompts)
        texts = (_LABEL.sub("", text) for text in texts)
        with torch.inference_mode():
            read = [self._encode(self.tokenizer.encode(t, return_tensors="pt")) for t in texts]
            states: Any = pad_sequence(read, batch_first=True)
            answers = self.network.generate(
                encoder_outputs=BaseModelOutput(states),
                attention_mask=pad_sequence([torch.ones(len(r)) for r in read], batch_first=True),
                max_new_tokens=MAX_TOKENS,
            )
        return [*self.tokenizer.batch_decode(answers, skip_special_tokens=True)]

    def _encode(self, ids: torch.Tensor) -> Any:
        """T5's encoder, without its matrix of position biases, which is most of its time.

        A bias depends on the distance alone. So with the queries reversed, each row of the matrix
        is a window on one short vector.
        """
        encoder, length = self.network.encoder, ids.shape[1]
        first = encoder.block[0].layer[0].SelfAttention
        buckets = first._relative_position_bucket(  # noqa: SLF001
            torch.arange(1 - length, length),
            num_buckets=first.relative_attention_num_buckets,
            max_distance=first.relative_attention_max_distance,
        )
        bias = first.relative_attention_bias(buckets).T.contiguous().unfold(1, length, 1)
        states = encoder.embed_tokens(ids)
        for attending, feed_forward in (block.layer for block in encoder.block):
            own, normed = attending.SelfAttention, attending.layer_norm(states)
            q, k, v = (
                linear(normed).view(1, length, own.n_heads, -1).transpose(1, 2)
                for linear in (own.q, own.k, own.v)
            )
            mixed = scaled_dot_product_attention(q.flip(2), k, v, bias[None], scale=1).flip(2)
            states = feed_forward(states + own.o(mixed.transpose(1, 2).flatten(2)))
        return encoder.final_layer_norm(states)[0]
