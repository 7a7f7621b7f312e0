// The gated activations on vectors, to a few units of f32's last place.
#pragma once

#include "backends/cpu/kernels/vectors.h"

namespace gatefuse::cpu::GATEFUSE_SET {

// For |x| up to 87: 2^n e^r, with n the integer nearest x / ln 2 and e^r by its series.
GATEFUSE_INLINE Floats exponential(Floats x) {
  const Floats shifted = multiply_add(x, broadcast(1.44269504F), broadcast(rounder));
  const Floats n = shifted - rounder;
  // ln 2 in two parts, of which the first is short enough for its product to be exact.
  const Floats r = multiply_add(n, broadcast(2.12194440e-4F), multiply_add(n, broadcast(-0.693359375F), x));
  constexpr float coefficients[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  Floats series = broadcast(1.0F / 720);
  for (const float coefficient : coefficients) series = multiply_add(series, r, broadcast(coefficient));
  return series * reinterpret_cast<Floats>((reinterpret_cast<Words>(shifted) + 127U) << 23);
}

// Keeps NaN.
GATEFUSE_INLINE Floats clamp(Floats x, float limit) {
  return greater(lesser(x, broadcast(limit)), broadcast(-limit));
}

GATEFUSE_INLINE Floats logistic(Floats x) {
  constexpr float limit = 87;
  return x < -limit ? Floats{} : 1.0F / (1.0F + exponential(-clamp(x, limit)));
}

// cap tanh(x / cap). Near zero the logistic form cancels, and the series takes over.
GATEFUSE_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats z = x / cap;
  const Floats square = z * z;
  const Floats series = 1.0F + square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315)));
  return square < 0.0625F ? x * series : cap * (2.0F * logistic(2.0F * z) - 1.0F);
}

GATEFUSE_INLINE Floats gated(const Activation& activation, Floats gate, Floats up) {
  switch (activation.kind) {
    case ActivationKind::situ:
      return soft_cap(gate, activation.gate_cap) * logistic(gate) * soft_cap(up, activation.up_cap);
    case ActivationKind::swiglu_clamped:
      gate = lesser(gate, broadcast(activation.limit));
      return gate * logistic(activation.alpha * gate) * (clamp(up, activation.limit) + 1.0F);
    case ActivationKind::geglu:  // (1 + tanh(z)) / 2 is logistic(2 z)
      return gate * logistic(1.59576912F * gate * (1.0F + 0.044715F * gate * gate)) * up;
    case ActivationKind::swiglu:
      break;
  }
  return gate * logistic(gate) * up;
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
