#include "whole_model/model_shapes.h"

#include <array>

#include "base/error.h"

namespace gatefuse::cli {

extern const ModelShape qwen3_30b_a3b, qwen35_35b_a3b, qwen35_27b, qwen38_flash_next, gpt_oss_20b,
    gemma4_26b_a4b, glm_47_flash;

std::span<const ModelShape* const> model_shapes() {
  static constexpr std::array all{&qwen3_30b_a3b, &qwen35_35b_a3b, &qwen35_27b,  &qwen38_flash_next,
                                  &gpt_oss_20b,   &gemma4_26b_a4b, &glm_47_flash};
  return all;
}

const ModelShape& find_model_shape(std::string_view name) {
  for (const ModelShape* shape : model_shapes()) {
    if (shape->name == name) return *shape;
  }
  fail(Status::invalid_argument, "there is no shape '", name, "'");
}

}  // namespace gatefuse::cli
