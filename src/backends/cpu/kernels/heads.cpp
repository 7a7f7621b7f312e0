// The bias, norm and rotation of one token's heads. Weight, rotation and scale fold into two factors for each
// dimension, which all heads share: out[i] = inverse_rms (head[i] own[i] + head[partner of i] other[i]).
#include "backends/cpu/kernels/stored.h"
#include "ops/qk_norm_rope.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

// A last vector may reach past its head.
constexpr int padded_size = largest_rotary_head + lanes;
// One head alone is a long chain of dependent steps, in short loops.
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

// Heads that go through each step together. A batch that is short repeats its last head.
template <class Head>
struct Batch {
  std::byte* data[batch];
  const std::byte* biases[batch];
  Floats inverses[batch];
  float (*values)[padded_size + 256];  // the padding keeps the heads in different sets of the cache

  template <class Visit>
  GATEFUSE_INLINE static void each(const Visit& visit) {
#pragma GCC unroll 4
    for (int i = 0; i < batch; ++i) visit(i);
  }

  // Half of the next token's heads is asked for while reading, and the rest while writing.
  GATEFUSE_INLINE void prefetch(const HeadRows& rows, int half) const {
    for (int line = 64 * half; line < rows.size * Head::bytes; line += 128)
      each([&](int i) GATEFUSE_LAMBDA { prefetch_bytes(data[i], rows.heads.next + line, 64); });
  }

  GATEFUSE_INLINE void read(const HeadRows& rows) {
    prefetch(rows, 0);
    Floats squares[batch] = {};
    const auto keep = [&](const auto& biased) GATEFUSE_LAMBDA {
      for_steps<lanes>(0, rows.size, [&](int64_t first, int count) GATEFUSE_LAMBDA {
        each([&](int i) GATEFUSE_LAMBDA {
          const Floats vector = biased(Head::read(data[i], first, count), i, first, count);
          save(vector, values[i] + first);
          squares[i] = multiply_add(vector, vector, squares[i]);
        });
      });
    };
    if (rows.bias.data == nullptr) {
      keep([](Floats vector, int, int64_t, int) GATEFUSE_LAMBDA { return vector; });
    } else {
      with_stored(rows.bias.type, [&](auto stored) GATEFUSE_LAMBDA {
        keep([&](Floats vector, int i, int64_t first, int count) GATEFUSE_LAMBDA {
          return multiply_add(stored.read(biases[i], first, count), broadcast(rows.bias_scale), vector);
        });
      });
    }
    each([&](int i) GATEFUSE_LAMBDA {
      inverses[i] = broadcast(rows.norm ? inverse_rms(squares[i], rows.size, rows.eps) : 1.0F);
    });
  }

  GATEFUSE_INLINE void write(const HeadRows& rows, const Factors& factors) const {
    prefetch(rows, 1);
    // partner(address) gives the values that those at the address turn with.
    const auto turn = [&](int begin, int end, const auto& partner) GATEFUSE_LAMBDA {
      for_steps<lanes>(begin, end, [&](int64_t first, int count) GATEFUSE_LAMBDA {
        const auto own = load<Floats>(factors.own + first);
        const auto other = load<Floats>(factors.other + first);
        each([&](int i) GATEFUSE_LAMBDA {
          const float* from = values[i] + first;
          Head::write(multiply_add(load<Floats>(from), own, partner(from) * other) * inverses[i], data[i],
                      first, count);
        });
      });
    };
    const int pairs = rows.pairs;
    for_steps<lanes>(2 * pairs, rows.size, [&](int64_t first, int count) GATEFUSE_LAMBDA {
      const auto own = load<Floats>(factors.own + first);
      each([&](int i) GATEFUSE_LAMBDA {
        Head::write(load<Floats>(values[i] + first) * own * inverses[i], data[i], first, count);
      });
    });
    if (rows.interleaved) {
      turn(0, 2 * pairs,
           [](const float* from) GATEFUSE_LAMBDA { return swap_neighbours(load<Floats>(from)); });
      return;
    }
    for (int half = 0; half < 2; ++half) {
      turn(half * pairs, (half + 1) * pairs,
           [&](const float* from) GATEFUSE_LAMBDA { return load<Floats>(from + (1 - 2 * half) * pairs); });
    }
  }
};

template <class Head>
void prepare_as(const HeadRows& arguments, const Factors& factors) {
  const HeadRows rows = arguments;
  alignas(Floats) float values[batch][padded_size + 256];
  for (auto& head : values) save(Floats{}, head + rows.size);
  for (int64_t first = 0; first < rows.count; first += batch) {
    Batch<Head> heads{.values = values};
    heads.each([&](int i) GATEFUSE_LAMBDA {
      const int64_t head = lesser<int64_t>(first + i, rows.count - 1);
      heads.data[i] = rows.heads.data + head * rows.stride;
      heads.biases[i] = rows.bias.data + (rows.bias.data != nullptr ? head * rows.bias_stride : 0);
    });
    heads.read(rows);
    heads.write(rows, factors);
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
