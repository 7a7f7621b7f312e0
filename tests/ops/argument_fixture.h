// Spoils valid calls, and sees that they are refused by name before anything is written.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "backends/devices.h"
#include "synthetic/weights.h"

namespace gatefuse {

class Arguments : public testing::Test {
 protected:
  Tensor input(Type type, std::initializer_list<int64_t> shape) {
    return inputs_
        .emplace_back(type == Type::i32 ? HostTensor(type, shape)
                                        : synthetic::weights(type, shape, random_, 1))
        .view();
  }
  Tensor output(Type type, std::initializer_list<int64_t> shape) {
    const HostTensor& tensor = outputs_.emplace_back(type, shape);
    std::fill_n(tensor.data(), tensor.bytes(), untouched);
    return tensor.view();
  }
  Experts experts() {
    return {{input(Type::q4_k, {4, 32, 256}), input(Type::q4_k, {4, 32, 256})},
            input(Type::q8_0, {4, 256, 32})};
  }
  Linear linear() {
    return {input(Type::f32, {3, 256}), input(Type::q4_k, {256, 256}), {}, output(Type::f32, {3, 256})};
  }

  // The call is valid until it is spoiled.
  template <class Call, class Spoil>
  void expect_refused(Call call, const std::string& message, Spoil spoil,
                      Status status = Status::invalid_argument) {
    EXPECT_NO_THROW(device_->plan(call));
    spoil(call);
    expect_error(call, {nullptr, workspace_.data(), workspace_.bytes()}, join_text(Call::name, ": ", message),
                 status);
  }

  void expect_error(const Operation& operation, const Execution& execution, const std::string& start,
                    Status status = Status::invalid_argument) {
    try {
      device_->run(operation, execution);
      ADD_FAILURE() << "accepted, though " << start;
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), status) << error.what();
      EXPECT_EQ(std::string(error.what()).substr(0, start.size()), start);
    }
    for (const HostTensor& tensor : outputs_) {
      EXPECT_EQ(std::count(tensor.data(), tensor.data() + tensor.bytes(), untouched), tensor.bytes())
          << start;
    }
  }

  size_t workspace_bytes(const Operation& operation) const {
    return device_->plan(operation).workspace_bytes;
  }

 private:
  static constexpr std::byte untouched{0x5A};
  std::unique_ptr<Device> device_ = open_device("cpu");
  synthetic::Random random_{1};
  HostTensor workspace_{Type::i8, {1 << 24}};
  std::vector<HostTensor> inputs_;
  std::vector<HostTensor> outputs_;
};

}  // namespace gatefuse
