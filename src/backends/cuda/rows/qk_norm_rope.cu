// A group of lanes takes a head, with eight of its values in each lane: two quads that turn with each other,
// or two that stay. A lane keeps its angles and weights for several heads. Longer heads, and those that
// differ in size, take a warp each. So do shapes that do not divide, value by value.

#include <bit>

#include "backends/cuda/rows/cache_write.cuh"
#include "backends/cuda/rows/forms.cuh"
#include "backends/cuda/rows/lane_heads.cuh"

namespace gatefuse::cuda {

namespace {

constexpr int largest_quad_head = 256;
constexpr int largest_warp_head = 512;
constexpr int lane_heads = 8;  // in the form `many`: enough to pay for finding the angles

struct HeadPart {
  View heads;  // [T, heads, size] of the first sequence
  int64_t sequence_stride;
  View bias, weight;
  int count;
  int pairs;
  bool norm;
  float scale;
  float inverse_size;
  View cache;  // optional [tokens, heads, size] of the first page
  int64_t page_stride;
};

struct RopeArguments {
  HeadPart parts[3];
  WarpPieces pieces;
  View cos, sin;  // strides[1] goes from pair to pair
  View positions;
  CachePlaces places;
  int table_rows;
  uint32_t tokens;  // of a sequence
  int piece_heads;  // that a warp takes
  int group_bits;   // a group has 2^group_bits lanes
  bool interleaved;
  float eps, bias_scale;
};

// A token's heads and its row of the tables.
struct Token {
  View heads;
  View cos, sin;
  int64_t position;
  bool has_angles;

  __device__ __forceinline__ Token(const RopeArguments& all, const HeadPart& part, uint32_t index)
      : heads(part.heads), cos(all.cos), sin(all.sin) {
    const uint32_t sequence = index / all.tokens;
    const uint32_t token = index % all.tokens;
    heads.data = part.heads.row(token) + sequence * part.sequence_stride;
    position = all.positions.data != nullptr ? load_id(all.positions.row(sequence), all.positions.type, token)
                                             : token;
    has_angles = position >= 0 && position < all.table_rows;
    cos.data = cos.row(static_cast<uint32_t>(position));
    sin.data = sin.row(static_cast<uint32_t>(position));
  }

  __device__ __forceinline__ float2 angle(uint32_t pair) const {
    return {*reinterpret_cast<const float*>(cos.row(0, pair)),
            *reinterpret_cast<const float*>(sin.row(0, pair))};
  }
};

// A lane's two quads. `offset` is four times its number within the head.
struct LaneQuads {
  bool is_used;
  bool turns;
  int columns[2];

  __device__ __forceinline__ LaneQuads(const HeadPart& part, int offset)
      : is_used(2 * offset < part.heads.columns), turns(offset < part.pairs) {
    columns[0] = turns ? offset : is_used ? offset + part.pairs : 0;
    columns[1] = columns[0] + (turns ? part.pairs : part.heads.columns / 2 - part.pairs);
  }
};

// All that changes a lane's quads but the norm and the bias.
struct Factors {
  float2 angles[4] = {{NAN, NAN}, {NAN, NAN}, {NAN, NAN}, {NAN, NAN}};
  float4 weights[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};

  template <bool aligned>
  __device__ __forceinline__ void read(const HeadPart& part, const Token& token, const LaneQuads& own,
                                       bool interleaved) {
    if (own.turns && token.has_angles) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        angles[i] = token.angle(interleaved ? own.columns[i / 2] / 2 + i % 2 : own.columns[0] + i);
    }
    if (part.weight.data != nullptr) {
      for_quads<2, aligned>(part.weight, 0, [&](auto from, int i) {
        weights[i] = from.widen(from.template fetch_within<Use::often>(own.columns[i]));
      });
    }
    for (float4& weight : weights) weight = weight * part.scale;
  }

  template <int batch>
  __device__ __forceinline__ void apply(LaneHeads<batch>& heads, bool turns, bool interleaved) const {
    heads.each([&](float4& a, float4& b, int) {
      a = times(a, weights[0]);
      b = times(b, weights[1]);
    });
    if (turns) heads.rotate(angles, interleaved);
  }
};

// The whole warp calls this. `cached` is null for a head that goes to no cache.
template <bool aligned>
__device__ __forceinline__ void write_quads(const QuadRow<aligned>& row, const int (&columns)[2], float4 a,
                                            float4 b, bool writes, char* cached, Type cache_type) {
  const Quad stored[2] = {row.narrow(a), row.narrow(b)};
  // The cache gets what kv_append would read.
  a = row.widen(stored[0]);
  b = row.widen(stored[1]);
  const bool quantizes = cache_type == Type::q8_0;
  if (quantizes) {
    write_q8_0(writes ? cached : nullptr, columns[0], a);
    write_q8_0(writes ? cached : nullptr, columns[1], b);
  }
  if (!writes) return;
  row.put_within(columns[0], stored[0]);
  row.put_within(columns[1], stored[1]);
  if (cached == nullptr || quantizes) return;
  const QuadRow<aligned> copy{cached, cache_type, row.columns};
  copy.put_within(columns[0], copy.narrow(a));
  copy.put_within(columns[1], copy.narrow(b));
}

// Only the form `many` knows the heads' type. A lane with no values or no head reads others, and writes
// nothing. A kernel that appends to a cache reads all but the heads before it waits.
template <Form form, Type known_type = Type::f32, bool appends = false>
__global__ __launch_bounds__(WarpPieces::threads) void quad_heads_kernel(
    const __grid_constant__ RopeArguments arguments, uint64_t* clock) {
  constexpr bool aligned = form != Form::unaligned;
  constexpr int batch = form == Form::many ? 2 : 1;
  const WarpPieces::Piece piece = arguments.pieces.own();
  const HeadPart& part = arguments.parts[piece.part];
  const int size = part.heads.columns;
  const int groups = 32 >> arguments.group_bits;
  const int group = threadIdx.x % 32 >> arguments.group_bits;
  const int offset = 4 * (threadIdx.x & ((1 << arguments.group_bits) - 1));
  const LaneQuads own(part, offset);
  const int(&columns)[2] = own.columns;
  if (form == Form::few && 2 * offset < part.weight.columns)
    prefetch_to_l2(part.weight.data + 2 * offset * value_bytes(part.weight.type));
  if (appends) release_next_kernel();
  if (!appends || !piece.exists) await_previous_kernel(clock);
  if (!piece.exists) return;

  const Token token(arguments, part, piece.token);
  const int begin = piece.index * arguments.piece_heads;
  const int end = min(begin + arguments.piece_heads, part.count);
  const auto head_at = [&](int first, int i) {
    return static_cast<uint32_t>(min(first + i * groups + group, end - 1));
  };
  const auto head_row = [&](int first, int i) {
    return QuadRow<aligned>{token.heads.row(0, head_at(first, i)),
                            form == Form::many ? known_type : token.heads.type, size};
  };
  Quad held[batch][2];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2 * batch; ++i)
      held[i / 2][i % 2] = head_row(first, i / 2).template fetch_within<Use::once>(columns[i % 2]);
  };
  if (!appends) fetch(begin);
  Factors factors;
  factors.read<aligned>(part, token, own, arguments.interleaved);
  char* cached = nullptr;
  if constexpr (appends) {
    const CachePlaces::Place place = arguments.places.find(piece.token, token.position);
    if (part.cache.data != nullptr && place.exists)
      cached = part.cache.row(place.row, head_at(begin, 0)) + place.page * part.page_stride;
    await_previous_kernel(clock);
    fetch(begin);
  }

#pragma unroll 1
  for (int first = begin; first < end; first += batch * groups) {
    LaneHeads<batch> heads;
    heads.each([&](float4& a, float4& b, int i) {
      a = head_row(first, i).widen(held[i][0]);
      b = head_row(first, i).widen(held[i][1]);
    });
    if (form == Form::many && first + batch * groups < end) fetch(first + batch * groups);
    if (part.bias.data != nullptr) {
      for_quads<2 * batch, aligned>(part.bias, 0, [&](auto from, int i) {
        from.data = part.bias.row(head_at(first, i / 2));
        float4& value = heads.values[i / 2][i % 2];
        value = add_scaled(value, from.widen(from.template fetch_within<Use::often>(columns[i % 2])),
                           arguments.bias_scale);
      });
    }
    if (part.norm) heads.normalize(1 << arguments.group_bits, own.is_used, part.inverse_size, arguments.eps);
    factors.apply(heads, own.turns, arguments.interleaved);
    heads.each([&](float4 a, float4 b, int i) {
      write_quads(head_row(first, i), columns, a, b, own.is_used && first + i * groups + group < end, cached,
                  appends ? part.cache.type : Type::f32);
    });
    if (form != Form::many) break;
  }
}

// A warp takes one head of aligned views, in two rounds of its lanes.
template <bool appends>
__global__ __launch_bounds__(WarpPieces::threads) void warp_heads_kernel(
    const __grid_constant__ RopeArguments arguments, uint64_t* clock) {
  constexpr int rounds = largest_warp_head / largest_quad_head;
  const WarpPieces::Piece piece = arguments.pieces.own();
  const HeadPart& part = arguments.parts[piece.part];
  if (appends) release_next_kernel();
  if (!appends || !piece.exists) await_previous_kernel(clock);
  if (!piece.exists) return;

  const Token token(arguments, part, piece.token);
  const int offset = 4 * (threadIdx.x % 32);
  const LaneQuads own[rounds] = {{part, offset}, {part, offset + largest_quad_head / 2}};
  // Calls visit(round) for those that the head reaches.
  const auto for_rounds = [&](auto visit) {
    visit(0);
    if (part.heads.columns > largest_quad_head) visit(1);
  };
  Factors factors[rounds];
  for_rounds([&](int round) { factors[round].read<true>(part, token, own[round], arguments.interleaved); });
  char* cached = nullptr;
  if constexpr (appends) {
    const CachePlaces::Place place = arguments.places.find(piece.token, token.position);
    if (part.cache.data != nullptr && place.exists)
      cached = part.cache.row(place.row, piece.index) + place.page * part.page_stride;
    await_previous_kernel(clock);
  }

  const QuadRow<true> row = quad_row<true>(token.heads, 0, piece.index);
  Quad held[rounds][2];
  for_rounds([&](int round) {
#pragma unroll
    for (int i = 0; i < 2; ++i) held[round][i] = row.fetch_within<Use::once>(own[round].columns[i]);
  });
  LaneHeads<1> heads[rounds];
  float squares = 0;
  for_rounds([&](int round) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float4& value = heads[round].values[0][i];
      value = row.widen(held[round][i]);
      if (part.bias.data != nullptr) {
        const QuadRow<true> bias = quad_row<true>(part.bias, piece.index);
        value = add_scaled(value, bias.widen(bias.fetch_within<Use::often>(own[round].columns[i])),
                           arguments.bias_scale);
      }
      if (own[round].is_used) squares = add_dot(squares, value, value);
    }
  });
  const float inverse = part.norm ? inverse_rms(warp_sum(squares), part.inverse_size, arguments.eps) : 1;
  for_rounds([&](int round) {
    float4(&values)[2] = heads[round].values[0];
    for (float4& value : values) value = value * inverse;
    factors[round].apply(heads[round], own[round].turns, arguments.interleaved);
    write_quads(row, own[round].columns, values[0], values[1], own[round].is_used, cached,
                appends ? part.cache.type : Type::f32);
  });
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
    inverse = inverse_rms(warp_sum(squares), part.inverse_size, arguments.eps);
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
    turn(first, second, token.has_angles ? token.angle(pair) : float2{NAN, NAN});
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
               part.scale,
               1.0F / static_cast<float>(heads.columns())};
  own.heads.vectors = own.heads.vectors && own.sequence_stride % (heads.type == Type::f32 ? 16 : 8) == 0;
  return own;
}

View table_of(const Tensor& table) {
  View view = view_of(table);
  view.strides[1] = QkNormRope::pair_stride(table);
  return view;
}

View cache_of(const Tensor& cache) {
  View view = view_of(cache.select(0, 0));
  view.vectors = cache.type == Type::q8_0 || (view.vectors && cache.strides[0] % 16 == 0);
  return view;
}

// Of the values that the call works on.
int64_t value_size(const QkNormRope& operation) {
  return (operation.is_fused() || operation.changes_v() ? operation.v : operation.q).columns();
}

bool has_quads(const QkNormRope& operation) {
  const auto divides = [](int64_t size) { return size % 8 == 0 && size <= largest_warp_head; };
  return divides(operation.q.columns()) && divides(value_size(operation)) && operation.pairs() % 4 == 0;
}

bool takes_a_warp_a_head(const QkNormRope& operation) {
  return operation.q.columns() > largest_quad_head || value_size(operation) != operation.q.columns();
}

// Whether each eight lanes hold whole blocks, where a cache needs that.
bool has_blocks(const QkNormRope& operation) {
  constexpr int block = formats::Q8_0::block_values;
  const bool quantizes = operation.k_cache.type == Type::q8_0 || operation.v_cache.type == Type::q8_0;
  return !quantizes || ((operation.q.columns() | operation.v.columns()) % (2 * block) == 0 &&
                        operation.pairs() % block == 0);
}

// One launch is worth it only where latency counts, or where the kernel is the same anyway.
bool appends_within(const Gpu& gpu, const QkNormRope& operation) {
  const Tensor& q = operation.q;
  return has_quads(operation) && has_blocks(operation) &&
         (takes_a_warp_a_head(operation) || is_few(gpu, q.rows() * q.columns())) &&
         !operation.k_cache.empty() &&
         all_aligned({view_of(q), view_of(operation.k), view_of(operation.v), view_of(operation.q_weight),
                      view_of(operation.k_weight), view_of(operation.q_bias), view_of(operation.k_bias),
                      view_of(operation.v_bias), view_of(operation.v_weight), cache_of(operation.k_cache),
                      cache_of(operation.v_cache)});
}

}  // namespace

const char* queue(Launcher& launcher, const QkNormRope& operation) {
  auto parts = operation.parts();
  if (operation.is_fused()) {
    if (!appends_within(launcher.gpu(), operation)) {
      QkNormRope plain = operation;
      plain.k_cache = {};
      const char* kernel = queue(launcher, plain);
      queue(launcher, KvAppend{operation.k_cache, operation.v_cache, operation.k, operation.v,
                               operation.slots, operation.positions, operation.page_table});
      return kernel;
    }
    parts[2].heads = operation.v.repeat(0, 1);
  }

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
                          .eps = operation.eps,
                          .bias_scale = operation.bias_scale};
  const auto launch = [&](auto kernel, Form form, int heads_a_warp) {
    const auto pieces = [&](int part) {
      return divide_up(int64_t{arguments.parts[part].count}, heads_a_warp);
    };
    arguments.piece_heads = heads_a_warp;
    arguments.pieces = WarpPieces::of(tokens, pieces(0), pieces(1), pieces(2));
    launcher.launch(kernel, arguments.pieces.grid(form), arguments);
  };
  bool aligned = true;
  bool has_one_type = true;
  int64_t values = 0;
  for (const HeadPart& part : arguments.parts) {
    aligned = aligned && all_aligned({part.heads, part.bias, part.weight});
    has_one_type = has_one_type && part.heads.type == q.type;
    values += tokens * part.count * size;
  }
  if (operation.is_fused()) {
    for (const auto& [part, cache] : {std::pair{1, &operation.k_cache}, {2, &operation.v_cache}}) {
      arguments.parts[part].cache = cache_of(*cache);
      arguments.parts[part].page_stride = cache->strides[0];
    }
    arguments.places = CachePlaces::of(operation.k_cache, operation.page_table, operation.slots);
  }
  if (!has_quads(operation) || (takes_a_warp_a_head(operation) && !aligned)) {
    launch(any_heads_kernel, Form::many, 1);
    return "any heads";
  }
  if (takes_a_warp_a_head(operation)) {
    launch(operation.is_fused() ? warp_heads_kernel<true> : warp_heads_kernel<false>, Form::few, 1);
    return "a warp a head";
  }
  arguments.group_bits = std::bit_width(static_cast<unsigned>(size / 8 - 1));
  const int groups = 32 >> arguments.group_bits;
  if (operation.is_fused()) {
    launch(quad_heads_kernel<Form::few, Type::f32, true>, Form::few, groups);
    return "few rows, appended";
  }
  return with_form(launcher.gpu(), values, aligned, [&](auto tag) {
    constexpr Form form = tag;
    if constexpr (form != Form::many) {
      launch(quad_heads_kernel<form>, form, groups);
    } else if (has_one_type) {
      const auto kernel = q.type == Type::f32   ? &quad_heads_kernel<form, Type::f32>
                          : q.type == Type::f16 ? &quad_heads_kernel<form, Type::f16>
                                                : &quad_heads_kernel<form, Type::bf16>;
      launch(kernel, form, lane_heads * groups);
    } else {
      launch(quad_heads_kernel<Form::few>, Form::few, groups);
    }
  });
}

}  // namespace gatefuse::cuda
