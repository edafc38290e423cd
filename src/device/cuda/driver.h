// Loads the kernels onto a GPU, and launches them through CUDA's driver.
#pragma once

#include <functional>
#include <memory>

#include "device/cuda/library.h"
#include "device/launcher.h"

namespace isoshard {

// `current_stream` gives the calling thread's, as the driver names it.
std::unique_ptr<Launcher> load_with_driver(const Library& driver, int device, std::function<void*()> current_stream);

// With the machine's driver, on torch's streams.
std::unique_ptr<Launcher> load_on_cuda(int device);

}  // namespace isoshard
