"""The tables of options that the example's writer does not find by their operators' names."""

from ai_edge_litert import schema_py_generated as schema

TABLES = {
    "CONV_3D_TRANSPOSE": "Conv3DOptions",
    **dict.fromkeys(("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), "RandomOptions"),
    "REDUCE_WINDOW": "ReduceWindowOptions",
    "STABLEHLO_CASE": "StablehloCaseOptions",
    "STABLEHLO_COMPOSITE": "StableHLOCompositeOptions",
    "STABLEHLO_GATHER": "StablehloGatherOptions",
    "STABLEHLO_PAD": "StablehloPadOptions",
    "STABLEHLO_REDUCE_WINDOW": "StablehloReduceWindowOptions",
    "STABLEHLO_RNG_BIT_GENERATOR": "StablehloRngBitGeneratorOptions",
    "STABLEHLO_SCATTER": "StablehloScatterOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
}
_WORDS = {"padding": schema.Padding, "fusedActivationFunction": schema.ActivationFunctionType}


def operator(g, name, inputs, output, **options):
    """As `g.operator`, for any operator."""
    if name not in TABLES:
        return g.operator(name, inputs, output, **options)
    g.operator(name, inputs, output)
    table, made = TABLES[name], g.subgraph.operators[-1]
    values = {key: getattr(_WORDS[key], x) if isinstance(x, str) else x for key, x in options.items()}
    union = "builtinOptions" if hasattr(schema.BuiltinOptions, table) else "builtinOptions2"
    setattr(made, union, getattr(schema, f"{table}T")(**values))
    setattr(made, f"{union}Type", getattr(getattr(schema, f"B{union[1:]}"), table))
    return output
