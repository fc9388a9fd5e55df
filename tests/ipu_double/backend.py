"""What the IPU's XLA backend takes: its ops, its dtypes, and its norms."""

import tensorflow as tf

from tests.ipu_double.config import machine

# Ops under this scope do a compiled op's work, and are no part of the program.
STAND_IN = "stand_in"

# Each has a kernel for the IPU in the source of SDK 3.4. Check there before you add one.
OPS = frozenset(
    """Abs AddN AddV2 All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BatchMatMulV2 BatchToSpaceND BiasAdd BiasAddGrad
    BroadcastGradientArgs BroadcastTo Cast ConcatOffset ConcatV2 Const Conv2D Conv2DBackpropFilter
    Conv2DBackpropInput Cos DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput DivNoNan Einsum Equal Erf Exp ExpandDims Fill FloorDiv
    FloorMod FusedBatchNormGradV3 FusedBatchNormV3 GatherV2 Greater GreaterEqual Identity
    IdentityN InvertPermutation IsFinite L2Loss Less LessEqual Log LogSoftmax LogicalAnd
    LogicalNot MatMul Max MaxPool MaxPoolGrad Maximum Mean Minimum Mul Neg NoOp NotEqual OneHot
    Pack Pad Pow Prod RandomUniform RandomUniformInt Range ReadVariableOp RealDiv Reciprocal Relu
    Relu6 Relu6Grad ReluGrad Reshape ResizeBilinear ResourceApplyAdam ResourceApplyGradientDescent
    ResourceApplyKerasMomentum Rsqrt RsqrtGrad SelectV2 Shape ShapeN Sigmoid SigmoidGrad Sign Size
    Slice Softmax SoftmaxCrossEntropyWithLogits Softplus SpaceToBatchND Sqrt Square
    SquaredDifference Squeeze StatelessRandomGetAlg StatelessRandomGetKeyCounter
    StatelessRandomNormalV2 StatelessRandomUniformV2 StopGradient StridedSlice StridedSliceGrad
    Sub Sum Tanh TanhGrad Tile Transpose Unpack VariableShape ZerosLike""".split()
)
CONDITIONALS = frozenset(("If", "StatelessIf", "Case", "StatelessCase"))
_CALLS = frozenset(("Placeholder", "PartitionedCall", "StatefulPartitionedCall"))
_DTYPES = {tf.bool, tf.float16, tf.float32, tf.int32, tf.int64, tf.resource}
_TAKE_8_BITS = {"BroadcastTo", "Cast", "Const", "ExpandDims", "Identity", "Reshape", *_CALLS}


def compiled(function, specs):
    """Traces `function`, records its nodes, and refuses what Poplar cannot compile."""
    traced = tf.function(function, autograph=False).get_concrete_function(specs)
    nodes = [node for node in nodes_of(traced) if STAND_IN not in node.name]
    for node in nodes:
        taken = _DTYPES | ({tf.uint8, tf.int8} if node.op in _TAKE_8_BITS else set())
        if node.op not in OPS | CONDITIONALS | _CALLS or dtypes_of(node) - taken:
            raise TypeError(f"An IPU cannot run {node.name}, a {node.op} of {dtypes_of(node)}.")
    machine.programs.append(nodes)
    return traced


def nodes_of(traced):
    graph = traced.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def dtypes_of(node):
    values = node.attr.values()
    return {tf.as_dtype(x) for v in values for x in ([v.type] if v.type else v.list.type)}


def moments(x, axes, shift=None, name=None, keep_dims=None, keepdims=None):
    """Graphcore's keeps float16 as it is, where stock TensorFlow's widens it to float32."""
    keeps = bool(keep_dims or keepdims)
    squares = tf.math.squared_difference(x, tf.stop_gradient(tf.reduce_mean(x, axes, True)))
    return tf.reduce_mean(x, axes, keeps), tf.reduce_mean(squares, axes, keeps)


def with_mean_like_inputs(fused_batch_norm):
    """Graphcore's function gives an absent mean the inputs' dtype, which may not be the scale's."""

    def function(x, scale, offset, mean=None, variance=None, **options):
        mean = tf.zeros([0], x.dtype) if mean is None else mean
        variance = tf.zeros([0], scale.dtype) if variance is None else variance
        return fused_batch_norm(x, scale, offset, mean, variance, **options)

    return function


def with_float16_parameters(fused_batch_norm):
    """Graphcore's op takes float16 for the scale, offset and statistics, and returns it."""

    def op(x, scale, offset, mean, variance, **attributes):
        given = {"scale": scale, "offset": offset, "mean": mean, "variance": variance}
        if scale.dtype != tf.float16:
            return fused_batch_norm(x=x, **given, **attributes)
        if {value.dtype for value in given.values()} != {tf.float16}:
            raise TypeError("The scale, offset, mean and variance need one dtype.")
        with tf.name_scope(STAND_IN):
            wide = {name: tf.cast(value, tf.float32) for name, value in given.items()}
            result = fused_batch_norm(x=x, **wide, **attributes)
            return type(result)(*(tf.cast(value, tf.float16) for value in result))

    return op
