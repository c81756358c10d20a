"""How results are printed and plotted."""
