// What the cases of the row-wise transformer operators share.
#pragma once

#include "conformance/cases/setting.h"

namespace gatefuse::conformance {

// Types, layouts, sizes, ranges and properties. An operator runs each in one of its modes or more.
std::vector<Setting> row_settings();
// Seeded draws of all that a row-wise operator varies.
Setting random_row_setting(synthetic::Random& random, int index);
// Names the case by the operator, the setting and the mode.
void add_row_case(Cases& cases, const char* operation, const Setting& setting, const std::string& mode,
                  Builder build);

// Gaussian values with the setting's deviation, where the first axis counts tokens.
HostTensor make_rows(Problem& problem, const Setting& setting, Type type,
                     std::initializer_list<int64_t> shape);
// Adds the array that takes a distant layout, if the setting has one.
size_t add_main_array(Problem& problem, const Setting& setting, Array array);
// Ids below `count` in the setting's type; with Ids::outside, about half of them are not.
HostTensor make_indices(Problem& problem, const Setting& setting, int64_t count,
                        std::initializer_list<int64_t> shape);

// To the contract's tolerance, and NaN wherever the reference has it.
void expect_rows(Problem& problem, const char* name, const Tensor& output, const Matrix& expected,
                 Type input);
void expect_bits(Problem& problem, const char* name, const Tensor& output, const HostTensor& expected);

}  // namespace gatefuse::conformance
