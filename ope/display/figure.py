"""The figure class of all plots. It has its own module so that matplotlib is imported only when a plot is drawn."""

import io

from matplotlib.figure import Figure

from ope.display.style import plot_style


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        with plot_style():
            self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()
