// A group of lanes takes a head, with eight of its values in each lane: two quads that turn with each other,
// or two that stay. A lane keeps its angles and weights for several heads. Shapes that do not divide so take
// a warp a head, value by value.

#include <bit>

#include "backends/cuda/rows/forms.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int largest_quad_head = 256;

struct HeadPart {
  View heads;  // [T, heads, size] of the first sequence
  int64_t sequence_stride;
  View bias, weight;
  int count;
  int pairs;
  bool norm;
  float scale;
};

struct RopeArguments {
  HeadPart parts[3];
  WarpPieces pieces;
  View cos, sin;  // strides[1] goes from pair to pair
  View positions;
  int table_rows;
  uint32_t tokens;  // of a sequence
  int group_bits;   // a group has 2^group_bits lanes
  bool interleaved;
  float inverse_size, eps, bias_scale;
};

// A token's heads and its row of the tables.
struct Token {
  const RopeArguments& arguments;
  View heads;
  int64_t position;

  __device__ __forceinline__ Token(const RopeArguments& all, const HeadPart& part, uint32_t index)
      : arguments(all), heads(part.heads) {
    const uint32_t sequence = index / all.tokens;
    const uint32_t token = index % all.tokens;
    heads.data = part.heads.row(token) + sequence * part.sequence_stride;
    position = all.positions.data != nullptr ? load_id(all.positions.row(sequence), all.positions.type, token)
                                             : token;
  }

  __device__ __forceinline__ float2 angle(int pair) const {
    if (position < 0 || position >= arguments.table_rows) return {NAN, NAN};
    return {*reinterpret_cast<const float*>(arguments.cos.row(position, pair)),
            *reinterpret_cast<const float*>(arguments.sin.row(position, pair))};
  }
};

__device__ __forceinline__ void turn(float& first, float& second, float2 angle) {
  const float turned = fmaf(first, angle.x, -(second * angle.y));
  second = fmaf(first, angle.y, second * angle.x);
  first = turned;
}

template <Form form, int batch>
__global__ __launch_bounds__(WarpPieces::threads) void quad_heads_kernel(
    const __grid_constant__ RopeArguments arguments, uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  const WarpPieces::Piece piece = arguments.pieces.own();
  const HeadPart& part = arguments.parts[piece.part];
  const int size = part.heads.columns;
  const int lanes = 1 << arguments.group_bits;
  const int groups = 32 >> arguments.group_bits;
  const int first_head = piece.index * groups * batch + (threadIdx.x % 32 >> arguments.group_bits);
  const int offset = 4 * (threadIdx.x & (lanes - 1));
  const bool turns = offset < part.pairs;
  const int low = turns ? offset : 2 * offset < size ? offset + part.pairs : size;
  const int high = low + (turns ? part.pairs : size / 2 - part.pairs);
  if (form == Form::few && low < part.weight.columns) {
    prefetch_to_l2(part.weight.data + 2 * offset * value_bytes(part.weight.type));
  }
  await_previous_kernel(clock);
  if (!piece.exists) return;

  const Token token(arguments, part, piece.token);
  const auto head_row = [&](int i) {
    QuadRow<aligned> row = quad_row<aligned>(token.heads, 0, first_head + i * groups);
    if (first_head + i * groups >= part.count) row.columns = 0;
    return row;
  };
  Quad held[batch][2];
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    held[i][0] = head_row(i).template fetch<Use::once>(low);
    held[i][1] = head_row(i).template fetch<Use::once>(high);
  }
  const auto weight = quad_row<aligned>(part.weight);
  const Quad weights[2] = {weight.template fetch<Use::often>(low), weight.template fetch<Use::often>(high)};
  float2 angles[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    angles[i] =
        turns ? token.angle(arguments.interleaved ? (i < 2 ? low : high) / 2 + i % 2 : low + i) : float2{};
  }
  const float4 ones{1, 1, 1, 1};
  const float4 low_weight = (weight.data != nullptr ? weight.widen(weights[0]) : ones) * part.scale;
  const float4 high_weight = (weight.data != nullptr ? weight.widen(weights[1]) : ones) * part.scale;

#pragma unroll
  for (int i = 0; i < batch; ++i) {
    const QuadRow<aligned> row = head_row(i);
    float4 a = row.widen(held[i][0]);
    float4 b = row.widen(held[i][1]);
    if (part.bias.data != nullptr && row.columns != 0) {
      const auto bias = quad_row<aligned>(part.bias, first_head + i * groups);
      const Quad biases[2] = {bias.template fetch<Use::often>(low), bias.template fetch<Use::often>(high)};
      a = add_scaled(a, bias.widen(biases[0]), arguments.bias_scale);
      b = add_scaled(b, bias.widen(biases[1]), arguments.bias_scale);
    }
    float inverse = 1;
    if (part.norm) {
      float squares = add_dot(add_dot(0, a, a), b, b);
#pragma unroll
      for (int distance = 16; distance > 0; distance /= 2) {
        if (distance < lanes) squares += __shfl_xor_sync(all_lanes, squares, distance);
      }
      inverse = inverse_rms(squares, arguments.inverse_size, arguments.eps);
    }
    a = a * inverse * low_weight;
    b = b * inverse * high_weight;
    if (turns && arguments.interleaved) {
      turn(a.x, a.y, angles[0]);
      turn(a.z, a.w, angles[1]);
      turn(b.x, b.y, angles[2]);
      turn(b.z, b.w, angles[3]);
    } else if (turns) {
      turn(a.x, b.x, angles[0]);
      turn(a.y, b.y, angles[1]);
      turn(a.z, b.z, angles[2]);
      turn(a.w, b.w, angles[3]);
    }
    row.write(low, a);
    row.write(high, b);
  }
}

__global__ __launch_bounds__(WarpPieces::threads) void any_heads_kernel(
    const __grid_constant__ RopeArguments arguments, uint64_t* clock) {
  const WarpPieces::Piece piece = arguments.pieces.own();
  const HeadPart& part = arguments.parts[piece.part];
  await_previous_kernel(clock);
  if (!piece.exists) return;
  const Token token(arguments, part, piece.token);
  char* head = token.heads.row(0, piece.index);
  const Type type = part.heads.type;
  const int size = part.heads.columns;
  const int lane = threadIdx.x % 32;
  const auto biased = [&](int i) {
    const float value = load(head, type, i);
    if (part.bias.data == nullptr) return value;
    return fmaf(load(part.bias.row(piece.index), part.bias.type, i), arguments.bias_scale, value);
  };
  float inverse = 1;
  if (part.norm) {
    float squares = 0;
    for (int i = lane; i < size; i += 32) squares = fmaf(biased(i), biased(i), squares);
    inverse = inverse_rms(warp_sum(squares), arguments.inverse_size, arguments.eps);
    __syncwarp();  // other lanes will write what this one read
  }
  const auto normed = [&](int i) {
    return biased(i) * inverse *
           ((part.weight.data != nullptr ? load(part.weight.data, part.weight.type, i) : 1) * part.scale);
  };
  for (int pair = lane; pair < part.pairs; pair += 32) {
    const int low = arguments.interleaved ? 2 * pair : pair;
    const int high = low + (arguments.interleaved ? 1 : part.pairs);
    float first = normed(low);
    float second = normed(high);
    turn(first, second, token.angle(pair));
    store(head, type, low, first);
    store(head, type, high, second);
  }
  for (int i = 2 * part.pairs + lane; i < size; i += 32) store(head, type, i, normed(i));
}

HeadPart part_of(const QkNormRope::Part& part) {
  const Tensor& heads = part.heads;
  HeadPart own{view_of(heads.select(0, 0)),
               heads.shape[0] > 1 ? heads.strides[0] : 0,
               view_of(part.bias),
               view_of(part.weight),
               static_cast<int>(heads.shape[2]),
               part.pairs,
               part.norm,
               part.scale};
  own.heads.vectors = own.heads.vectors && own.sequence_stride % (heads.type == Type::f32 ? 16 : 8) == 0;
  return own;
}

View table_of(const Tensor& table) {
  View view = view_of(table);
  view.strides[1] = QkNormRope::pair_stride(table);
  return view;
}

}  // namespace

const char* queue(Launcher& launcher, const QkNormRope& operation) {
  const auto parts = operation.parts();
  const Tensor& q = parts[0].heads;
  const int size = static_cast<int>(q.columns());
  const int64_t tokens = q.shape[0] * q.shape[1];
  RopeArguments arguments{.parts = {part_of(parts[0]), part_of(parts[1]), part_of(parts[2])},
                          .cos = table_of(operation.cos),
                          .sin = table_of(operation.sin),
                          .positions = view_of(operation.positions),
                          .table_rows = static_cast<int>(operation.cos.shape[0]),
                          .tokens = static_cast<uint32_t>(q.shape[1]),
                          .interleaved = operation.interleaved,
                          .inverse_size = 1.0F / static_cast<float>(size),
                          .eps = operation.eps,
                          .bias_scale = operation.bias_scale};
  const auto launch = [&](auto kernel, Form form, int heads_a_warp) {
    const auto pieces = [&](int part) {
      return divide_up(int64_t{arguments.parts[part].count}, heads_a_warp);
    };
    arguments.pieces = WarpPieces::of(tokens, pieces(0), pieces(1), pieces(2));
    launcher.launch(kernel, arguments.pieces.grid(form), arguments);
  };
  if (size % 8 != 0 || size > largest_quad_head || operation.pairs() % 4 != 0) {
    launch(any_heads_kernel, Form::many, 1);
    return "any heads";
  }
  arguments.group_bits = std::bit_width(static_cast<unsigned>(size / 8 - 1));
  const int groups = 32 >> arguments.group_bits;
  bool aligned = true;
  int64_t values = 0;
  for (const HeadPart& part : arguments.parts) {
    aligned = aligned && all_aligned({part.heads, part.bias, part.weight});
    values += tokens * part.count * size;
  }
  return with_form(launcher.gpu(), values, aligned, [&](auto tag) {
    constexpr Form form = tag;
    constexpr int batch = form == Form::many ? 4 : 1;
    if constexpr (form == Form::many) {
      if (tune("V", 0) == 1) return launch(quad_heads_kernel<form, 2>, form, groups * 2);
      if (tune("V", 0) == 2) return launch(quad_heads_kernel<form, 7>, form, groups * 7);
    }
    launch(quad_heads_kernel<form, batch>, form, groups * batch);
  });
}

}  // namespace gatefuse::cuda
