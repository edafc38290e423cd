#include "optim/matrix_owners.h"

#include <algorithm>
#include <set>
#include <utility>

namespace isoshard {
namespace {

// The multiplications of one Newton-Schulz iteration.
double cost_of(const MatrixJob& job) {
  const auto narrow = static_cast<double>(std::min(job.rows, job.columns));
  return narrow * narrow * (2 * static_cast<double>(std::max(job.rows, job.columns)) + narrow);
}

// Each goes to the rank with the least so far, unless its holder has room for it.
void choose_owners(std::vector<MatrixJob>& batch, int ranks) {
  std::vector<double> loads(ranks);
  std::set<std::pair<double, int>> by_load;
  for (int rank = 0; rank < ranks; ++rank) by_load.emplace(0, rank);
  double total = 0;
  for (const MatrixJob& job : batch) total += cost_of(job);
  for (MatrixJob& job : batch) {
    const auto [least, idlest] = *by_load.begin();
    const double fair_share = std::max(total / ranks, least + cost_of(job));
    job.owner = job.holder >= 0 && loads[job.holder] + cost_of(job) <= fair_share ? job.holder : idlest;
    by_load.erase({loads[job.owner], job.owner});
    by_load.emplace(loads[job.owner] += cost_of(job), job.owner);
  }
}

}  // namespace

std::vector<std::vector<MatrixJob>> share_out(std::vector<MatrixJob> jobs, int ranks, std::int64_t elements_a_rank) {
  std::stable_sort(jobs.begin(), jobs.end(), [](auto& a, auto& b) { return cost_of(a) > cost_of(b); });
  std::vector<std::vector<MatrixJob>> batches;
  std::int64_t elements = 0;
  for (const MatrixJob& job : jobs) {
    // Neighbours cost about the same, so a batch with a multiple of the ranks leaves none idle.
    if (batches.empty() || (elements >= elements_a_rank * ranks && std::ssize(batches.back()) % ranks == 0)) {
      batches.emplace_back();
      elements = 0;
    }
    batches.back().push_back(job);
    elements += job.rows * job.columns;
  }
  for (std::vector<MatrixJob>& batch : batches) choose_owners(batch, ranks);
  return batches;
}

}  // namespace isoshard
