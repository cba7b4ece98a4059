"""A study's table in LaTeX."""

import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = {
    "gain": "Gain",
    "settling_time": "Settling time",
    "steady_error": "Steady error",
    "effort": "Effort",
    "success": r"Success (\%)",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
_GREEK += " upsilon phi chi psi omega"
# The other capitals look like Latin letters, and LaTeX has no command for them.
_CAPITALS = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P Sigma Sigma T Upsilon Phi X Psi Omega"
_SYMBOLS = {"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty", "∫": "int", "‖": "Vert"}
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"${character}$" for character in "<>|"},
        # After a line's end, LaTeX would take these for its arguments.
        **{character: f"{{{character}}}" for character in "[*"},
        **{chr(ord("α") + i): name if name == "o" else f"$\\{name}$" for i, name in enumerate(_GREEK.split())},
        **{chr(0x391 + i): f"$\\{name}$" if name[1:] else name for i, name in enumerate(_CAPITALS.split())},
        **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
        **{chr(ord("₀") + digit): f"$_{digit}$" for digit in range(10)},
        "\N{MINUS SIGN}": "$-$",
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
    }
)


def text(value: str) -> str:
    return " ".join(value.split()).translate(_ESCAPES)


def number(value: float) -> str:
    """To three digits, without the dollar signs."""
    if value == 0 or 0.01 <= abs(value) < 999.5:
        return f"{value:#.3g}".rstrip(".") if value else "0"
    mantissa, exponent = f"{value:.2e}".split("e")
    return rf"{mantissa} \times 10^{{{int(exponent)}}}"


def _cell(row: Any, column: str) -> str:
    if not math.isfinite(row[column]):
        return "--"
    if column == "success":
        # Neither all nor none unless that is so.
        share = row[column]
        return str(round(100 * share) if share in (0, 1) else min(max(round(100 * share), 1), 99))
    return f"${number(row[column])}$" + r"\rlap{$^\dagger$}" * bool(column == "steady_error" and row["at_floor"])


def table(frame: "pd.DataFrame", threshold: float) -> str:
    """Rows grouped by noise, if there are noises."""
    columns = [column for column in _HEADINGS if column in frame]
    noisy = frame.index.nlevels == 2
    headings = [*["Noise"] * noisy, "Model", *(_HEADINGS[column] for column in columns)]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{'l' * (1 + noisy)}{'r' * len(columns)}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
    ]
    for noise, rows in frame.groupby(level="noise", sort=False) if noisy else [("", frame)]:
        lines.append(r"\midrule")
        for place, (key, row) in enumerate(rows.iterrows()):
            names = [text(str(noise)) * (place == 0), text(key[0])] if noisy else [text(key)]
            lines.append(" & ".join([*names, *(_cell(row, column) for column in columns)]) + r" \\")
    notes = [f"Medians over the starts. Settled: the error stays below ${number(threshold)}$."]
    notes += [r"$^\dagger$Within the solver's own error."] * bool(frame["at_floor"].any())
    lines.append(r"\bottomrule")
    lines += [rf"\multicolumn{{{len(headings)}}}{{l}}{{\footnotesize {note}}} \\" for note in notes]
    return "\n".join([*lines, r"\end{tabular}", ""])
