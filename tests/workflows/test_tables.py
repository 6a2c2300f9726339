"""CSV serialization of tables."""

import numpy as np

from turnlink.workflows.tables import to_csv


def test_csv_escapes_formulas_in_text_but_not_numbers():
    table = {
        "=h": ["=1+1", "@a", "-x", 'a,"b"'],
        "n": np.array([-1.0, 2, 3, 4]),
        "m": np.array([-0.5, np.nan, 1e-9, 1]),
    }
    assert to_csv(table) == '\'=h,n,m\n\'=1+1,-1,-0.5\n\'@a,2,\n\'-x,3,1e-09\n"a,""b""",4,1.0\n'
