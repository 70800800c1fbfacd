"""The loss curves, as a picture."""

import io

from matplotlib.figure import Figure

from model.training.state import Check, best_of


def plot_losses(checks: list[Check], short_windows_until: int) -> bytes:
    """A PNG. It is drawn without pyplot, so it needs no display."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    steps, best = [check.step for check in checks], best_of(checks)
    axes.plot(steps, [check.training_loss for check in checks], ".-", label="training")
    axes.plot(steps, [check.validation_loss for check in checks], ".-", label="validation, at each check")
    axes.plot(best.step, best.validation_loss, "k*", markersize=11, label=f"kept: step {best.step:,}")
    if short_windows_until:
        # Shade the steps with short windows, where the validation loss can rise without any overfitting.
        axes.axvspan(0, short_windows_until, color="0.93", label="trained on part of the context, validated on all")
    axes.set(xlabel="step", ylabel="loss (nats per character)")
    axes.grid(alpha=0.3)
    axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    return picture.getvalue()
