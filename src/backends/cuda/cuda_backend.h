#pragma once

#include "device/backend.h"

namespace gatefuse::cuda {

Backend backend();

}  // namespace gatefuse::cuda
