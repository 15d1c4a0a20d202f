#include "torch_artifacts/preflight.h"

#include <sys/utsname.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/gpu.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

constexpr char kCopyAgain[] =
    "It is damaged, or from another build. Copy the artifact and its manifest together.";

std::set<std::string> cpu_features() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    if (line.rfind("flags", 0) != 0) continue;
    std::istringstream words(line);
    return {std::istream_iterator<std::string>(words), std::istream_iterator<std::string>()};
  }
  return {};
}

std::vector<std::string> missing_features(const std::vector<std::string>& features) {
  const std::set<std::string> present = cpu_features();
  std::vector<std::string> missing;
  for (const std::string& feature : features) {
    if (!present.count(feature)) missing.push_back(feature);
  }
  return missing;
}

std::map<std::string, std::vector<std::string>> levels_of(const Target& target) {
  auto levels = target.variants;
  levels[target.cpu] = target.cpu_features;
  return levels;
}

std::pair<int, int> major_and_minor(const std::string& version) {
  return {std::stoi(version), std::stoi(version.substr(version.find('.') + 1))};
}

std::optional<int> parse_gpu_index(const std::string& device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device.rfind(kPrefix, 0) != 0) return std::nullopt;
  const char* last = device.data() + device.size();
  uint8_t index;
  const auto [end, error] = std::from_chars(device.data() + kPrefix.size(), last, index);
  return error == std::errc() && end == last ? std::optional<int>(index) : std::nullopt;
}

DLDevice choose_gpu(const Target& target, std::optional<int> asked) {
  const std::vector<int> present = gpu::architectures();
  const int index = asked ? *asked : gpu::current_device();
  if (index >= static_cast<int>(present.size())) {
    throw LoadError(
        concat("There is no cuda:", index, ": this process sees ", present.size(), " GPUs."));
  }
  const int arch = present[index];
  const auto is_compatible = [&](int built) {
    return target.later_gpus ? arch >= built : arch == built;
  };
  if (std::none_of(target.cuda_archs.begin(), target.cuda_archs.end(), is_compatible)) {
    throw LoadError(concat("The artifact was built for the GPU architectures (",
                           join(target.cuda_archs), "), but cuda:", index, " is ", arch,
                           ". Build it with ", arch, " in `cuda_archs`."));
  }
  return {kDLCUDA, index};
}

}  // namespace

void check_files(const Manifest& manifest, const std::filesystem::path& folder, bool digests) {
  for (const File& file : manifest.files) {
    const std::string path = (folder / file.name).string();
    const auto unreadable = [&](const std::error_code& error) {
      return LoadError(
          concat("Cannot read ", path, ": ", error.message(), ". Keep it beside its manifest."));
    };
    std::error_code error;
    const uint64_t size = std::filesystem::file_size(path, error);
    if (error) throw unreadable(error);
    if (size != file.size) {
      throw LoadError(concat(path, " has ", size, " bytes, but its manifest says ", file.size, ". ",
                             kCopyAgain));
    }
    if (!digests) continue;
    const std::string digest = sha256_of_file(path);
    if (digest.empty()) throw unreadable({errno, std::generic_category()});
    if (digest != file.sha256) {
      throw LoadError(concat(path, " does not match its manifest's SHA-256. ", kCopyAgain));
    }
  }
}

DLDevice check_hardware(const Target& target, const std::string& device) {
  const std::optional<int> index = target.device == "cuda" ? parse_gpu_index(device) : std::nullopt;
  if (!device.empty() && device != target.device && !index) {
    throw LoadError(
        concat("The artifact was built for device '", target.device, "', not '", device, "'."));
  }
  utsname system{};
  uname(&system);
  if (target.architecture != "any" && target.architecture != system.machine) {
    throw LoadError(
        concat("The artifact was built for ", target.architecture, ", not ", system.machine, "."));
  }
  if (const auto missing = missing_features(target.cpu_features); !missing.empty()) {
    throw LoadError(concat("The artifact was built for ", target.cpu, ", but this CPU lacks ",
                           join(missing), ". Build it with a lower `cpu`."));
  }
  return target.device == "cpu" ? kCpu : choose_gpu(target, index);
}

std::vector<std::string> runnable_cpus(const Target& target) {
  const auto levels = levels_of(target);
  std::vector<std::string> usable;
  for (const auto& [level, features] : levels) {
    if (missing_features(features).empty()) usable.push_back(level);
  }
  std::stable_sort(usable.begin(), usable.end(), [&](const auto& first, const auto& second) {
    return levels.at(first).size() > levels.at(second).size();
  });
  return usable;
}

std::string choose_cpu(const Target& target, const std::string& asked) {
  if (asked.empty()) return runnable_cpus(target).at(0);
  const auto levels = levels_of(target);
  std::vector<std::string> names;
  for (const auto& entry : levels) names.push_back(entry.first);
  if (!levels.count(asked)) {
    throw LoadError(concat("The artifact has code for ", join(names), ", not '", asked, "'."));
  }
  if (const auto missing = missing_features(levels.at(asked)); !missing.empty()) {
    throw LoadError(
        concat("This CPU cannot run ", asked, ": it lacks ", join(missing), ". Omit `cpu`."));
  }
  return asked;
}

void check_version(const Manifest& manifest, const std::string& library, const std::string& running,
                   bool allow_newer) {
  const std::string& built = manifest.versions.at(library);
  const auto needed = major_and_minor(built), present = major_and_minor(running);
  if (present < needed || (present > needed && !allow_newer)) {
    throw LoadError(concat("The artifact was built with ", library, " ", built,
                           ", but this process has ", running, ". Run it with ", library, " ",
                           built, ", or build it again."));
  }
}

}  // namespace torch_artifacts
