#pragma once

#include "backend/backend.h"

namespace gatefuse::cuda {

Backend backend();

}  // namespace gatefuse::cuda
