CASES = {}  # by operator, the input's dtype, and the case's name


def case(operators, dtypes):
    """A case may set `g.adjust`, which makes random inputs valid, `g.calls` for a model with state, and
    `g.runs_on` if only one runtime has the operator.
    """

    def register(function):
        for operator in operators.split():
            for dtype in dtypes.split():
                CASES[operator, dtype, function.__name__] = function
        return function

    return register


NUMBERS = "float32 int8 uint8 int16 int32 int64"
MOVED = f"{NUMBERS} bool"
