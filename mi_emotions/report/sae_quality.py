"""The table of an SAE's quality, whether it was trained here or elsewhere."""

from mi_emotions.report.blocks import Table, show
from mi_emotions.sae.quality import MEASURES, Quality


def quality_table(card: Quality) -> Table:
    """Return a table with a row for each measure, and a column each for the SAE and for PCA."""
    pca_heading = f"PCA, {card.pca_components} components"

    def row(title: str, sae_cell: str, pca_cell: str = "–") -> dict[str, str]:
        return {"": title, "SAE": sae_cell, pca_heading: pca_cell}

    rows = [
        row(title, show(getattr(card.sae, name), ".1%"), show(getattr(card.pca, name), ".1%"))
        for name, title in MEASURES.items()
    ]
    rows += [
        row("Mean squared error (the study's measure)", show(card.sae.mse, ".3g"), show(card.pca.mse, ".3g")),
        row("Active latents a token", show(card.l0, ".1f")),
        row("Latents that never fire", show(card.dead, ".1%")),
    ]
    caption = (
        f"On {card.test_tokens:,} tokens of test topics, with 95% intervals. The largest dimension holds "
        f"{card.largest_dimension_share:.0%} of the variance."
    )
    return Table(caption, rows)
