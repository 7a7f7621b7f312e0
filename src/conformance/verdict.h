#pragma once

#include <string>

namespace gatefuse::conformance {

// How a result compares with the reference. Errors are relative L2 errors of rows.
struct Verdict {
  bool passed = true;
  double error = 0;       // of the row that comes nearest to its bound, or passes it furthest
  double bound = 0;       // that row's; 0 where only equal bits will do
  double mean_error = 0;  // over all rows
  std::string detail;     // on failure: what is wrong and where

  // Keeps the first failure, or else the error nearest to its bound.
  void merge(const Verdict& other) {
    if (passed && (!other.passed || bound == 0 || other.error * bound > error * other.bound)) *this = other;
  }
};

}  // namespace gatefuse::conformance
