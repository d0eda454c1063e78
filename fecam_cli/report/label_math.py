r"""Mathematics in the name of a row, such as Ours$_\alpha$, which is to be set as such.

Only letters, signs, scripts and the commands below count. Anything else stays text, so a name can
neither break a document nor run a command in it.
"""

import re

_GREEK = (
    "alpha beta gamma delta epsilon varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
    "sigma tau phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_SYMBOLS = f"{_GREEK} ell infty dagger ddagger star ast times pm cdot prime sim leq geq approx"
_FONTS = "mathrm|mathbf|mathit|mathcal|mathsf"
_SIGN = rf"(?:[A-Za-z0-9+\-=.,:/*()<>]|\\(?:{_SYMBOLS.replace(' ', '|')})(?![A-Za-z]))"


def _formula(depth: int) -> str:
    """Return the pattern of a formula with up to `depth` levels of braces."""
    atom = _SIGN
    if depth:
        atom = rf"(?:{_SIGN}|(?:\\(?:{_FONTS}))?\{{{_formula(depth - 1)}\}})"
    scripts = rf"(?:_{atom}(?:\^{atom})?|\^{atom}(?:_{atom})?)(?! *[_^])"
    return rf"(?:{atom}|{scripts}| )++"


_MATH = rf"(\$(?=[^$]*[_^\\]){_formula(2)}\$)"  # compiling it would slow every start


def split_math(label: str) -> list[str]:
    """Return a label's text and formulas by turns, text first. With a stray $, all is text."""
    parts = re.split(_MATH, label) if "$" in label else [label]
    return [label] if any("$" in text for text in parts[::2]) else parts
