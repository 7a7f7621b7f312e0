// The gated activations on vectors, to a few units of f32's last place.
#pragma once

#include "backends/cpu/kernels/stored.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// Several vectors go through each step together: a core cannot look far enough ahead to overlap whole chains.
template <int count, class Step>
GATEFUSE_INLINE void for_each_vector(Floats (&vectors)[count], const Step& step) {
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) {
    vectors[i] = step(i);
    pin(vectors[i]);
  }
}

// Keeps NaN.
GATEFUSE_INLINE Floats clamp(Floats x, float lowest, float highest) {
  Floats high = broadcast(highest);
  Floats low = broadcast(lowest);
  // Against constants, GCC compares and blends in place of one instruction.
  pin(high);
  pin(low);
  return greater(lesser(x, high), low);
}

// results[i] = 1 + e^-x[i], of which the logistic function is the inverse. The power is 2^n 2^f, with n an
// integer. At the lowest x, n is 128 and the result infinite. `coarse` has an error of 7.5e-5, for results
// that are rounded to 16 bits.
template <bool coarse = false, int count>
GATEFUSE_INLINE void logistic_divisors(const Floats (&x)[count], Floats (&results)[count]) {
  const Floats factor = broadcast(-1.44269504F);
  Floats shifted[count];
  Floats f[count];
  for_each_vector(f, [&](int i) GATEFUSE_LAMBDA { return clamp(x[i], -88.75F, 87); });
  // The low bits then hold the exponent of 2^n.
  for_each_vector(
      shifted, [&](int i) GATEFUSE_LAMBDA { return multiply_add(f[i], factor, broadcast(rounder + 127)); });
  for_each_vector(
      f, [&](int i) GATEFUSE_LAMBDA { return multiply_add(f[i], factor, (rounder + 127) - shifted[i]); });
  for_each_vector(results, [&](int i) GATEFUSE_LAMBDA {
    // A minimax polynomial, in pairs of terms, which keeps the chain short.
    const auto pair = [&](float low, float high)
                          GATEFUSE_LAMBDA { return multiply_add(f[i], broadcast(high), broadcast(low)); };
    Floats power;
    if constexpr (coarse) {
      power = multiply_add(pair(0.242611143F, 0.0551716704F), f[i], broadcast(0.693260987F));
      power = multiply_add(power, f[i], broadcast(0.999928072F));
    } else {
      const Floats square = f[i] * f[i];
      power = multiply_add(pair(0.00967151286F, 0.00132647271F), square, pair(0.240222421F, 0.0555073375F));
      power = multiply_add(power, square, pair(1.0F, 0.693146978F));
    }
    return multiply_add(power, reinterpret_cast<Floats>(reinterpret_cast<Words>(shifted[i]) << 23),
                        broadcast(1.0F));
  });
}

// In place, cap tanh(x / cap). Near zero the logistic form cancels, and the series takes over.
template <int count>
GATEFUSE_INLINE void soft_caps(Floats (&x)[count], float cap) {
  Floats doubled[count];
  Floats divisors[count];
  for_each_vector(doubled, [&](int i) GATEFUSE_LAMBDA { return x[i] / (cap / 2); });
  logistic_divisors(doubled, divisors);
  for_each_vector(x, [&](int i) GATEFUSE_LAMBDA {
    const Floats square = 0.25F * doubled[i] * doubled[i];
    const Floats series = 1.0F + square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315)));
    return square < 0.0625F ? x[i] * series : cap * (2.0F / divisors[i] - 1.0F);
  });
}

// Each activation is a function of the gate times one of up. These compute them in place. The kind comes
// apart so that it can be a constant.
template <bool coarse = false, int count>
GATEFUSE_INLINE void gate_factors(ActivationKind kind, const Activation& activation, Floats (&gate)[count]) {
  if (kind == ActivationKind::bilinear) return;
  if (kind == ActivationKind::swiglu_clamped) {
    for_each_vector(gate,
                    [&](int i) GATEFUSE_LAMBDA { return lesser(gate[i], broadcast(activation.limit)); });
  }
  Floats logits[count];
  Floats divisors[count];
  for_each_vector(logits, [&](int i) GATEFUSE_LAMBDA {
    // (1 + tanh(z)) / 2 is logistic(2 z).
    if (kind == ActivationKind::geglu) return 1.59576912F * gate[i] * (1.0F + 0.044715F * gate[i] * gate[i]);
    return kind == ActivationKind::swiglu_clamped ? activation.alpha * gate[i] : gate[i];
  });
  logistic_divisors<coarse>(logits, divisors);
  if (kind == ActivationKind::situ) soft_caps(gate, activation.gate_cap);
  for_each_vector(gate, [&](int i) GATEFUSE_LAMBDA {
    return (kind == ActivationKind::glu ? broadcast(1.0F) : gate[i]) / divisors[i];
  });
}

template <int count>
GATEFUSE_INLINE void up_factors(ActivationKind kind, const Activation& activation, Floats (&up)[count]) {
  if (kind == ActivationKind::situ) soft_caps(up, activation.up_cap);
  if (kind != ActivationKind::swiglu_clamped) return;
  for_each_vector(
      up, [&](int i) GATEFUSE_LAMBDA { return clamp(up[i], -activation.limit, activation.limit) + 1.0F; });
}

// gate = activation(gate, up). It spoils `up`.
template <int count>
GATEFUSE_INLINE void apply_gates(ActivationKind kind, const Activation& activation, Floats (&gate)[count],
                                 Floats (&up)[count]) {
  gate_factors(kind, activation, gate);
  up_factors(kind, activation, up);
  for_each_vector(gate, [&](int i) GATEFUSE_LAMBDA { return gate[i] * up[i]; });
}

GATEFUSE_INLINE Floats gated(const Activation& activation, Floats gate, Floats up) {
  Floats gates[] = {gate};
  Floats ups[] = {up};
  apply_gates(activation.kind, activation, gates, ups);
  return gates[0];
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
