"""The model replica's own reading of each grammar, so that its shortlists and guesses hold only what may come next."""

import asyncio
from collections.abc import Sequence

from decoding.arrays import Flags
from decoding.spec import TaskSpec
from decoding.steering.grammar import Grammar, Grammars
from model.vocabulary import Vocabulary


class GrammarMasks:
    """Indexes the vocabulary at first use, since many servers never see a grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.end_token_ids, self._token_bytes = vocabulary.end_token_ids, vocabulary.token_bytes
        self._grammars: Grammars | None = None
        self._indexing = asyncio.Lock()

    async def prepare(self, source: str) -> None:
        """Call it before a task with this grammar runs, so that the step loop does not wait for the compile."""
        async with self._indexing:
            if self._grammars is None:
                self._grammars = await asyncio.to_thread(Grammars, self._token_bytes, self.end_token_ids)
        if source not in self._grammars:
            await asyncio.to_thread(self._grammars.compile, source)

    def forbidden(self, spec: TaskSpec, choice: int, output: Sequence[int]) -> Flags | None:
        if not spec.options.grammar:
            return None
        assert self._grammars
        return Grammar(self._grammars, spec.options.grammar, spec).forbidden(choice, tuple(output))
