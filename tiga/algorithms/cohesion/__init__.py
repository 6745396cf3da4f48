"""How tightly nodes are knit: triangles, clustering coefficients and cores."""
