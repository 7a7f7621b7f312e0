#pragma once

#include "device/backend.h"

namespace gatefuse::cpu {

Backend backend();

}  // namespace gatefuse::cpu
