//! The operators. What follows from the output's shape is not repeated in them.

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Unary(Unary),
    /// Both operands have the output's rank, and broadcast.
    Binary(Binary),
    Clip {
        min: f32,
        max: f32,
    },
    /// Condition, then, else.
    Select,
    /// To the output's dtype and quantization. Floats become plain integers by truncation.
    Convert,
    /// Input, weights as (spatial.., input channels of a group, output channels), bias.
    Conv {
        window: Window,
        groups: usize,
    },
    /// As `Conv`, with one group and no dilation. The window's pads are cut from the output.
    TransposeConv(Window),
    Pool(Pooling, Window),
    /// Over the last axis: input, weights as (outputs, inputs), and maybe a bias.
    FullyConnected,
    MatMul,
    /// Over the last axis, like the next three.
    Softmax,
    LogSoftmax,
    /// Input, scale, bias.
    LayerNorm {
        epsilon: f32,
    },
    /// Input, scale.
    RmsNorm {
        epsilon: f32,
    },
    /// Input, scale, bias. Over the spatial axes of each channel.
    InstanceNorm {
        epsilon: f32,
    },
    /// The axes are kept, with size 1.
    Reduce(Reduction, Vec<usize>),
    CumSum {
        axis: usize,
        exclusive: bool,
        reverse: bool,
    },
    Resize {
        linear: bool,
        sampling: Sampling,
    },
    Reshape,
    /// For each axis of the output, that of the input.
    Transpose(Vec<usize>),
    Concat {
        axis: usize,
    },
    Slice(Vec<Span>),
    /// Before and after each axis.
    Pad(Padding, Vec<[usize; 2]>),
    Tile,
    /// Data and indices, like the next. Indices are not negative.
    Gather {
        axis: usize,
    },
    GatherElements {
        axis: usize,
    },
    /// Channels are ordered as (block row, block column, channel), also in the next.
    DepthToSpace,
    SpaceToDepth,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    Abs,
    Atan,
    Ceil,
    Cos,
    Elu(f32),
    Erf,
    Exp,
    Floor,
    Gelu,
    HardSwish,
    Log,
    Neg,
    Not,
    /// Halves go to the even neighbour.
    Round,
    Rsqrt,
    Sigmoid,
    Sign,
    Sin,
    Sqrt,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers are truncated.
    Div,
    Pow,
    Min,
    Max,
    /// The second operand is the slope below zero.
    Prelu,
    And,
    Or,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reduction {
    Sum,
    Mean,
    Min,
    Max,
    /// Over one axis; the first of equals.
    ArgMin,
    ArgMax,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Max,
    /// Of the elements inside the input: padding does not count.
    Average,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Padding {
    Constant(f32),
    Edge,
    /// Mirrored about the outermost element.
    Reflect,
    /// Mirrored about the border.
    Symmetric,
    Wrap,
}

/// Where in the input an output element of a resize lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sampling {
    Asymmetric,
    HalfPixel,
    AlignCorners,
}

/// One entry for each spatial axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub size: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub pads: Vec<[usize; 2]>,
}

/// What a slice takes of one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub start: usize,
    pub stride: usize,
}

impl Op {
    /// Whether it only picks and places the elements of its first input, which keep their storage.
    pub fn moves(&self) -> bool {
        matches!(
            self,
            Self::Reshape
                | Self::Transpose(_)
                | Self::Slice(_)
                | Self::Pad(..)
                | Self::Tile
                | Self::Gather { .. }
                | Self::GatherElements { .. }
                | Self::DepthToSpace
                | Self::SpaceToDepth
                | Self::Pool(Pooling::Max, _)
                | Self::Resize { linear: false, .. }
        )
    }

    /// The same for operands whose axis `i` is the axis `axes[i]` of the present ones.
    pub fn on_axes(&self, axes: &[usize]) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Concat { axis }
            | Self::CumSum { axis, .. }
            | Self::Gather { axis }
            | Self::GatherElements { axis } => {
                *axis = axes.iter().position(|old| old == axis).expect("its own axis is kept");
            }
            Self::Slice(spans) => *spans = axes.iter().map(|&old| spans[old]).collect(),
            Self::Pad(_, amounts) => *amounts = axes.iter().map(|&old| amounts[old]).collect(),
            Self::Reduce(_, reduced) => {
                *reduced = (0..axes.len()).filter(|&new| reduced.contains(&axes[new])).collect();
            }
            _ => {}
        }
        op
    }

    /// Whether it runs on a device's matrix unit.
    pub fn is_heavy(&self) -> bool {
        matches!(
            self,
            Self::Conv { .. } | Self::TransposeConv(_) | Self::FullyConnected | Self::MatMul
        )
    }
}

impl Span {
    /// Just past the last of `count` elements.
    pub fn end(self, count: usize) -> usize {
        self.start + (count - 1) * self.stride + 1
    }
}

impl Binary {
    /// As TFLite, NNAPI and NNRt all have it.
    pub fn usual_name(self) -> &'static str {
        match self {
            Self::Add => "ADD",
            Self::Sub => "SUB",
            Self::Mul => "MUL",
            Self::Div => "DIV",
            Self::Pow => "POW",
            Self::Min => "MINIMUM",
            Self::Max => "MAXIMUM",
            Self::Prelu => "PRELU",
            Self::And => "LOGICAL_AND",
            Self::Or => "LOGICAL_OR",
            Self::Equal => "EQUAL",
            Self::NotEqual => "NOT_EQUAL",
            Self::Less => "LESS",
            Self::LessEqual => "LESS_EQUAL",
            Self::Greater => "GREATER",
            Self::GreaterEqual => "GREATER_EQUAL",
        }
    }

    pub fn compares(self) -> bool {
        use Binary::{Equal, Greater, GreaterEqual, Less, LessEqual, NotEqual};
        matches!(self, Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual)
    }
}

impl Reduction {
    pub fn is_index(self) -> bool {
        matches!(self, Self::ArgMin | Self::ArgMax)
    }
}
