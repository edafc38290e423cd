// The kernels' text, which the build embeds so that installing needs no CUDA toolkit.
#pragma once

#include <vector>

namespace isoshard::kernels::cuda {

struct SourceFile {
  const char* name;
  const char* text;
};

// The program, and then the files that it includes.
std::vector<SourceFile> source_files();

}  // namespace isoshard::kernels::cuda
