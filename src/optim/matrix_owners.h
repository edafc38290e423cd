// Shares whole matrices out among ranks, so that each has about as much to compute.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace isoshard {

struct MatrixJob {
  std::size_t parameter = 0;
  std::int64_t index = 0;  // In its stack.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int holder = -1;  // A rank that has all of it already, if it lies in one shard.
  int owner = -1;
};

// Sets the owners, and cuts the jobs into batches of about `elements_a_rank` for each rank. All ranks get one answer.
std::vector<std::vector<MatrixJob>> share_out(std::vector<MatrixJob> jobs, int ranks, std::int64_t elements_a_rank);

}  // namespace isoshard
