#include "libtorch/ledger_file.h"

#include <c10/util/error.h>
#include <unistd.h>

#include <fstream>

#include "isoshard/error.h"

namespace isoshard {
namespace {

// The hash of a line from the array with that name to the end of the arrays, or else 0.
std::size_t hash_from(const std::string& line, const std::string& array) {
  const std::size_t first = line.find('"' + array + "\":");
  if (first == std::string::npos) return 0;
  return std::hash<std::string>()(line.substr(first, line.rfind(",\"lr\":") - first));
}

}  // namespace

LedgerFile::LedgerFile(std::filesystem::path path) : path_(std::move(path)) {
  if (path_.has_parent_path()) create_directories(path_.parent_path());
  read_steps();  // First, since a process loses its lock when it closes the file.
  stream_.reset(std::fopen(path_.c_str(), "ab"));
  if (!stream_) throw Error("cannot keep the ledger ", path_.string(), ": ", c10::utils::str_error(errno), ".");
  if (lockf(fileno(stream_.get()), F_TLOCK, 0) != 0 && (errno == EACCES || errno == EAGAIN)) {
    throw Error("another job is writing to ", path_.string(), ". Give each a ledger of its own.");
  }
}

void LedgerFile::read_steps() {
  const std::string header =
      std::string(R"({"format":")") + kLedgerFormat + R"(","version":)" + std::to_string(kLedgerVersion) + ',';
  const std::string step = R"({"step":)";
  std::ifstream file(path_, std::ios::binary);
  std::string line(header.size(), '\0');
  line.resize(file.read(line.data(), std::ssize(line)).gcount());
  // A kill can cut any line short.
  if (!header.starts_with(line.substr(0, line.find('\n')))) {
    throw Error("", path_.string(), " is not a ledger that this release can add to. Give this run a new file.");
  }
  while (std::getline(file, line)) {
    if (!line.starts_with(step) || line.find("]}") == std::string::npos) continue;
    const std::int64_t number = std::strtoll(&line[step.size()], nullptr, 10);
    earlier_.erase(earlier_.lower_bound(number), earlier_.end());
    earlier_[number] = {hash_from(line, "update"), hash_from(line, "weights")};
  }
}

void LedgerFile::append(const std::string& header, std::int64_t step, const Arrays& arrays, const std::string& line) {
  if (!is_resumed_) {
    const std::size_t weights = std::hash<std::string>()(R"("update":)" + ledger_array(arrays.front().second));
    is_resumed_ = earlier_.contains(step - 1) && earlier_[step - 1].update == weights;
  }
  if (earlier_.contains(step) && earlier_[step].all == hash_from(line, "weights")) {
    // From the file's last step, this run simply goes on.
    if (step == earlier_.rbegin()->first) earlier_.clear();
    return;
  }
  if (!earlier_.empty() && !*is_resumed_) {
    throw Error("", path_.string(), " is the ledger of another run. Give this run a new file, or remove that one.");
  }
  earlier_.clear();
  const bool is_empty = file_size(path_) == 0;
  const std::string text = (has_header_ ? "" : (is_empty ? "" : "\n") + header + '\n') + line + '\n';
  has_header_ = true;
  if (std::fputs(text.c_str(), stream_.get()) < 0 || std::fflush(stream_.get()) != 0) {
    throw Error("cannot keep the ledger ", path_.string(), ": ", c10::utils::str_error(errno),
                ". Give a place that has room.");
  }
}

}  // namespace isoshard
