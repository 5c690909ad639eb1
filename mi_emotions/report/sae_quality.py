"""The table of an SAE's quality, whether it was trained here or elsewhere."""

from mi_emotions.report.blocks import Table, show
from mi_emotions.sae.quality import MEASURES, Quality


def quality_table(card: Quality) -> Table:
    pca = f"PCA, {card.pca_components} components"
    rows = [
        {"": title, "SAE": show(getattr(card.sae, name), ".1%"), pca: show(getattr(card.pca, name), ".1%")}
        for name, title in MEASURES.items()
    ]
    rows += [
        {
            "": "Mean squared error (the study's measure)",
            "SAE": show(card.sae.mse, ".3g"),
            pca: show(card.pca.mse, ".3g"),
        },
        {"": "Active latents a token", "SAE": show(card.l0, ".1f"), pca: "–"},
        {"": "Latents that never fire", "SAE": show(card.dead, ".1%"), pca: "–"},
    ]
    caption = (
        f"On {card.test_tokens:,} tokens of test topics, with 95% intervals. The largest dimension holds "
        f"{card.largest_dimension_share:.0%} of the variance."
    )
    return Table(caption, rows)
