#pragma once

#include "device/backend.h"

namespace gatefuse::reference {

Backend backend();

}  // namespace gatefuse::reference
