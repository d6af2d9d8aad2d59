"""What a workload says about its trained model: how it is asked, and how it answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from ignite_lm.config.schema import Config, PairedConfig
from ignite_lm.data.batches import Example
from ignite_lm.data.files.columns import Columns, Input
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.paired.reading import read_inputs
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.errors import InputError
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.workloads.queries import Cut, Query, Searcher, Wanted

MANY = 1024  # queries, which are sorted by their length together
C = TypeVar("C", bound=Config)


class InUse(Generic[C]):
    name: ClassVar[str]
    marks_cuts = False  # an output that reaches --max-new-tokens comes as a `Cut`
    continues_text = True  # an output starts with its input

    config: C
    tokenizer: Any
    codec: Codec
    source_columns: Columns = ()  # what the run read as its input

    def takes_decoding(self) -> bool:
        return True

    def queries_at_once(self) -> int:
        """A workload that makes its own batches takes MANY."""
        return self.config.eval_batch_size

    def to_query(self, value: str | Sequence[str]) -> Query:
        """From a text, or from its parts."""
        asked = Conversation.saying(value) if isinstance(value, str) else Conversation.of_parts(value)
        return Query(asked.source, asked)

    def next_query(self, asked: Query, reply: str, line: str) -> Query:
        """On a terminal, the one that follows a query and its reply."""
        return self.to_query(line)

    def _pair_settings(self) -> PairedConfig:
        return PairedConfig(source=self.config.source)

    def file_queries(self, given: Input) -> Iterator[Query]:
        """One for each row of a table, or for each line of a text file."""
        if not given.has_columns(self.source_columns):
            return map(self.to_query, given.lines())
        if given.second_source:
            raise InputError(
                f"A {self.name} run has no --second-source. Join columns with a template in --source."
            )
        rows = read_inputs(given, self._pair_settings(), self.source_columns)
        return (Query(row.source, row, row.fields) for row in rows)

    def output_schema(self, decoding: Decoding) -> str | None:
        """The JSON schema that outputs are held to."""
        return None

    def cuts(self, query: Query, decoding: Decoding) -> bool:
        """Whether the model sees only a part of it."""
        return False

    def prediction_form(self, decoding: Decoding, wanted: Wanted) -> dict[str, Any]:
        """A made-up prediction, for the types of its fields. It refuses options that do not apply."""
        wanted.refuse_but(self.name)
        form: dict[str, Any] = {"prediction": [""] if (decoding.num_return_sequences or 1) > 1 else ""}
        return form | ({"cut": False} if self.marks_cuts else {})

    def predict_queries(
        self, queries: Sequence[Query], decoding: Decoding, wanted: Wanted
    ) -> list[dict[str, Any]]:
        """The fields of each one's prediction."""
        texts = self.answer_queries(queries, decoding)
        each = len(texts) // len(queries)
        groups = (texts[at : at + each] for at in range(0, len(texts), each))
        return [
            {"prediction": list(map(str, own)) if each > 1 else str(own[0])}
            | ({"cut": any(isinstance(text, Cut) for text in own)} if self.marks_cuts else {})
            for own in groups
        ]

    def searcher(self) -> Searcher:
        raise InputError(
            "A search needs vectors, and this model gives none. Name an `embed` run or an "
            "embedding model. A cross-encoder goes to --reranker, and a plain encoder needs --workload embed."
        )

    def relevance(self, pairs: Sequence[Sequence[str]]) -> Any:
        """A tensor with the probability that each passage answers its query."""
        raise InputError(
            f"--reranker names a model for `{self.name}`. Name a `rerank` run or a cross-encoder."
        )

    def validation_texts(self, examples: Sequence[Example]) -> Iterable[str]:
        """What these examples of the validation split were made from, for trying an export's tokenizer."""
        return (self.codec.decode(example["input_ids"]) for example in examples)

    def chat_format(self, literal: Callable[[str], str]) -> str | None:
        """A Jinja template that writes messages as the run did. `literal` quotes a text for it."""
        return self.tokenizer.chat_template and self.tokenizer.get_chat_template()

    def prompt_ids(self, text: str) -> list[int]:
        """What that template should give for one question."""
        messages = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def answer_queries(self, queries: Sequence[Query], decoding: Decoding) -> list[str]:
        """The outputs of each query, one after another."""
        return self.respond([query.text for query in queries], decoding)

    def respond(self, texts: Sequence[str], decoding: Decoding) -> list[str]:
        """What the `generate` command answers to each text."""
        raise InputError(self.generates_nothing())

    @classmethod
    def generates_nothing(cls) -> str:
        return f"The {cls.name} workload generates nothing. Give it a respond() method."
