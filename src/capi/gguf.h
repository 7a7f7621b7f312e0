#pragma once

#include <memory>

#include "gguf/file.h"

struct gf_gguf {
  std::shared_ptr<const gatefuse::gguf::File> file;
};
