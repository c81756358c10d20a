"""Apart from `plotting`, so that matplotlib is imported only to draw."""

import io

from matplotlib.figure import Figure

from ope.display.plots import styled


class ShownFigure(Figure):
    """A notebook shows it even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        with styled():
            self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()
