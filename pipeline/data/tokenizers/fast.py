"""Faster back ends, each used only while it agrees with the tokenizer's own library."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.data.tokenizers.base import Ids

log = logging.getLogger(__name__)

Encode = Callable[[bytes], Ids]

# Places where BPE implementations are known to part ways.
_PROBES = (
    "Hello world. It's 2024, they'RE here; we'll SEE, I'd've 1234567 3.14159 1,000,000!",
    "  two spaces,   three\tand\t\ttabs \n \n\n\r\n\r\nend  ",
    "def f(x):\n    return x ** 2  # comment\n\n\n        pass\n/* c */ a//b\n",
    "naïve café Ünïcödé e\u0301 \u212b ﬁ ＡＢＣ １２３ ½ ² İı ſ 'ſ ǅ",
    "a \u00a0\u2003\u3000\u200b\ufeff\x85\u2028b",
    "日本語のテキスト、中文。한국어 Привет مرحبا שלום ٣٤٥ नमस्ते ภาษาไทย",
    "😀👩‍👩‍👧🇫🇷 \U0001d400 \ufffd ▁under▁",
    "camelCaseHTTPServer snake_case ALLCAPS https://example.com/a?b=c&d=%20 ----==== ....",
    " " * 300 + "x" + "\n" * 100 + "a" * 500,
    "\x1c\x1f\x0b\x0c\x1b[0m",
    " ",
    "x",
)
_SPOT_CHECK_BYTES = 512
_SPOT_CHECK_EVERY = 1_000_000
# The back ends remember every word they see. Starting them afresh now and then bounds that.
_REBUILD_EVERY = 128_000_000


class CheckedEncoder:
    """Encodes with the first back end that passes the parity check, or else the reference."""

    def __init__(
        self,
        reference: Encode,
        backends: dict[str, Callable[[], Encode]],
        special_tokens: Sequence[str],
    ) -> None:
        self._reference = reference
        self._candidates = dict(backends)
        typed = "a " + " b".join([*special_tokens[:20], *special_tokens[-20:]])
        self._probes = [probe.encode() for probe in (*_PROBES, typed)]
        self._choose()

    def _choose(self) -> None:
        self.backend, self._encode = "reference", self._reference
        self._since_built = self._since_checked = 0
        for name, build in list(self._candidates.items()):
            try:
                encode = build()
                if all(self._agrees(encode, probe) for probe in self._probes):
                    self.backend, self._encode = name, encode
                    return
            except BaseException as error:
                _pass_on_interrupts(error)
                log.debug("%s cannot load this tokenizer: %s", name, error)
            del self._candidates[name]

    def _agrees(self, encode: Encode, text: bytes) -> bool:
        return np.array_equal(self._attempt(encode, text), self._reference(text))

    def _attempt(self, encode: Encode, text: bytes) -> Ids:
        try:
            return encode(text)
        except BaseException as error:
            _pass_on_interrupts(error)
            return self._reference(text)

    def __call__(self, texts: Sequence[bytes]) -> list[Ids]:
        if texts and self.backend != "reference":
            self._look_after_backend(texts)
        return [self._attempt(self._encode, text) for text in texts]

    def _look_after_backend(self, texts: Sequence[bytes]) -> None:
        if self._since_built > _REBUILD_EVERY:
            self._choose()
        size = sum(map(len, texts))
        self._since_built += size
        self._since_checked += size
        if self._since_checked > _SPOT_CHECK_EVERY:
            self._since_checked = 0
            sample = texts[0][:_SPOT_CHECK_BYTES].decode(errors="ignore").encode()
            if not self._agrees(self._encode, sample):
                log.warning("%s disagrees with the tokenizer on %r; not used", self.backend, sample)
                del self._candidates[self.backend]
                self._choose()


def _pass_on_interrupts(error: BaseException) -> None:
    # A panic in Rust arrives as a BaseException.
    if isinstance(error, KeyboardInterrupt | SystemExit):
        raise error
