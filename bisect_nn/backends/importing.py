from bisect_nn.backends.abilities import MOST_SHOWN_ELEMENTS, Followable, Following, View  # noqa: F401
