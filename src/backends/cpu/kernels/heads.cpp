// The bias, norm and rotation of one token's heads. Weight, rotation and scale fold into two factors for each
// dimension, which all heads share: out[i] = inverse_rms (head[i] own[i] + head[partner of i] other[i]).
#include "backends/cpu/kernels/stored.h"
#include "ops/qk_norm_rope.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

// A last vector may reach past its head.
constexpr int padded_size = largest_rotary_head + lanes;
// Heads whose norms are computed side by side, since each is a long chain of dependent steps.
constexpr int batch = 4;

struct Factors {
  alignas(Floats) float own[padded_size];
  alignas(Floats) float other[padded_size];
};

void fold(const HeadRows& rows, float* __restrict own, float* __restrict other) {
  with_stored(rows.weight.type, [&](auto stored) GATEFUSE_LAMBDA {
    for_steps<lanes>(0, rows.size, [&](int64_t first, int count) GATEFUSE_LAMBDA {
      const Floats weight =
          rows.weight.data != nullptr ? stored.read(rows.weight.data, first, count) : broadcast(1.0F);
      save(weight * rows.scale, own + first);
    });
  });
  const int pairs = rows.pairs;
  const auto turn = [&, cos = rows.cos, sin = rows.sin](int pair, int first, int second) GATEFUSE_LAMBDA {
    other[first] = own[second] * -sin[pair];
    other[second] = own[first] * sin[pair];
    own[first] *= cos[pair];
    own[second] *= cos[pair];
  };
  if (rows.interleaved) {
    for (int pair = 0; pair < pairs; ++pair) turn(pair, 2 * pair, 2 * pair + 1);
  } else {
    for (int pair = 0; pair < pairs; ++pair) turn(pair, pair, pair + pairs);
  }
  save(Floats{}, other + 2 * pairs);
}

// Of the next token's head, this much is asked for while reading, and the rest while writing.
template <class Head>
GATEFUSE_INLINE int first_half(const HeadRows& rows) {
  return round_up(rows.size * Head::bytes / 2, 64);
}

// Gives the sums of squares of the lanes.
template <class Head>
GATEFUSE_INLINE Floats read_head(const HeadRows& rows, int64_t head, float* __restrict values) {
  const std::byte* data = rows.heads.data + head * rows.stride;
  prefetch_bytes(data, rows.heads.next, first_half<Head>(rows));
  Floats squares{};
  const auto keep = [&](int64_t first, Floats vector) GATEFUSE_LAMBDA {
    save(vector, values + first);
    squares += vector * vector;
  };
  if (rows.bias.data == nullptr) {
    for_steps<4 * lanes>(0, rows.size, [&](int64_t start, int length) GATEFUSE_LAMBDA {
      for_steps<lanes>(0, length, [&](int64_t first, int count) GATEFUSE_LAMBDA {
        keep(start + first, Head::read(data, start + first, count));
      });
    });
  } else {
    const std::byte* bias = rows.bias.data + head * rows.bias_stride;
    with_stored(rows.bias.type, [&](auto stored) GATEFUSE_LAMBDA {
      for_steps<lanes>(0, rows.size, [&](int64_t first, int count) GATEFUSE_LAMBDA {
        keep(first, multiply_add(stored.read(bias, first, count), broadcast(rows.bias_scale),
                                 Head::read(data, first, count)));
      });
    });
  }
  return squares;
}

template <class Head>
GATEFUSE_INLINE void write_head(const HeadRows& rows, const Factors& factors, const float* values,
                                float inverse, std::byte* data) {
  const auto turn = [&](int64_t first, int count, Floats own, Floats partner) GATEFUSE_LAMBDA {
    const Floats turned =
        multiply_add(own, load<Floats>(factors.own + first), partner * load<Floats>(factors.other + first));
    Head::write(turned * inverse, data, first, count);
  };
  prefetch_bytes(data, rows.heads.next + first_half<Head>(rows),
                 rows.size * Head::bytes - first_half<Head>(rows));
  const int pairs = rows.pairs;
  if (rows.interleaved) {
    for_steps<lanes>(0, 2 * pairs, [&](int64_t first, int count) GATEFUSE_LAMBDA {
      const auto both = load<Floats>(values + first);
      turn(first, count, both, swap_neighbours(both));
    });
  } else {
    for_steps<lanes>(0, pairs, [&](int64_t first, int count) GATEFUSE_LAMBDA {
      const auto low = load<Floats>(values + first);
      const auto high = load<Floats>(values + first + pairs);
      turn(first, count, low, high);
      turn(first + pairs, count, high, low);
    });
  }
  for_steps<lanes>(2 * pairs, rows.size, [&](int64_t first, int count) GATEFUSE_LAMBDA {
    Head::write(load<Floats>(values + first) * load<Floats>(factors.own + first) * inverse, data, first,
                count);
  });
}

template <class Head>
void prepare_as(const HeadRows& arguments, const Factors& factors) {
  const HeadRows rows = arguments;
  // The padding keeps the heads of a batch in different sets of the cache.
  alignas(Floats) float values[batch][padded_size + 256];
  for (auto& head : values) save(Floats{}, head + rows.size);
  for (int64_t first = 0; first < rows.count; first += batch) {
    const int64_t count = lesser<int64_t>(batch, rows.count - first);
    float inverses[batch];
    for (int64_t i = 0; i < count; ++i) {
      const Floats squares = read_head<Head>(rows, first + i, values[i]);
      inverses[i] = rows.norm ? inverse_rms(squares, rows.size, rows.eps) : 1;
    }
    for (int64_t i = 0; i < count; ++i) {
      write_head<Head>(rows, factors, values[i], inverses[i], rows.heads.data + (first + i) * rows.stride);
    }
  }
}

}  // namespace

void prepare_heads(const HeadRows& rows) {
  Factors factors;
  save(Floats{}, factors.own + rows.size);
  fold(rows, factors.own, factors.other);
  with_stored(rows.heads.type, [&](auto stored) { prepare_as<decltype(stored)>(rows, factors); });
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
