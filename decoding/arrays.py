"""The array types of this package."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
"""One value for each token of the vocabulary, or a row of them for each sequence."""

Ids = NDArray[np.signedinteger[Any]]
