#include "base/cpu_allowance.h"

#include <sched.h>

#include <thread>

#include "base/cgroup.h"
#include "base/host.h"
#include "support/file_helpers.h"

namespace gatefuse {
namespace {

using Files = std::initializer_list<std::pair<std::string, std::string>>;

template <class Read>
auto read_from(Read read, const std::string& mounts, const std::string& groups, Files files) {
  const Scratch root;
  const auto write = [&](const std::string& name, const std::string& contents) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    root.write(name, contents);
  };
  write("proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts);
  write("proc/self/cgroup", groups);
  for (const auto& [name, contents] : files) write(name, contents);
  return read(root / "");
}

std::optional<double> quota_of(const std::string& mounts, const std::string& groups, Files files) {
  return read_from(cgroup_cpu_quota, mounts, groups, files);
}

constexpr const char* unified = "30 22 0:26 / /groups rw,nosuid shared:4 - cgroup2 cgroup2 rw\n";

TEST(CgroupQuota, Version2) {
  EXPECT_EQ(quota_of(unified, "0::/\n", {{"groups/cpu.max", "250000 100000\n"}}), 2.5);
  EXPECT_EQ(quota_of(unified, "0::/\n", {{"groups/cpu.max", "max 100000\n"}}), std::nullopt);
}

TEST(CgroupQuota, TheTightestAncestorCounts) {
  EXPECT_EQ(quota_of(unified, "0::/pods/pod/app\n",
                     {{"groups/pods/cpu.max", "800000 100000\n"},
                      {"groups/pods/pod/cpu.max", "300000 100000\n"},
                      {"groups/pods/pod/app/cpu.max", "400000 100000\n"},
                      {"groups/pods/other/cpu.max", "100000 100000\n"}}),
            3);
}

TEST(CgroupQuota, Version1BelowAContainersMount) {
  const std::string mounts =
      "31 22 0:27 /docker/abc /set ro - cgroup cgroup rw,cpuset\n"
      "32 22 0:28 /docker/abc /time ro - cgroup cgroup rw,cpu,cpuacct\n";
  EXPECT_EQ(quota_of(mounts, "5:cpuset:/docker/abc\n4:cpu,cpuacct:/docker/abc/job\n0::/\n",
                     {{"set/cpu.cfs_quota_us", "1000\n"},
                      {"set/cpu.cfs_period_us", "100000\n"},
                      {"time/cpu.cfs_quota_us", "-1\n"},
                      {"time/cpu.cfs_period_us", "100000\n"},
                      {"time/job/cpu.cfs_quota_us", "25000\n"},
                      {"time/job/cpu.cfs_period_us", "50000\n"}}),
            0.5);
}

TEST(CgroupQuota, MissingOrMalformedFilesSetNoLimit) {
  EXPECT_EQ(quota_of("", "", {}), std::nullopt);
  EXPECT_EQ(quota_of(unified, "nonsense\n", {{"groups/cpu.max", "1 1\n"}}), std::nullopt);
  for (const char* contents : {"", "100000", "100000 0", "-5 100000", "many"}) {
    EXPECT_EQ(quota_of(unified, "0::/\n", {{"groups/cpu.max", contents}}), std::nullopt) << contents;
  }
}

TEST(HostMemory, IsTheTightestLimitOfTheCgroups) {
  EXPECT_EQ(read_from(host_memory_bytes, unified, "0::/pods/pod/app\n",
                      {{"groups/pods/memory.max", "8000000\n"},
                       {"groups/pods/pod/memory.max", "3000000\n"},
                       {"groups/pods/pod/app/memory.max", "max\n"},
                       {"groups/pods/other/memory.max", "1000\n"}}),
            3000000);
  EXPECT_EQ(read_from(host_memory_bytes, "31 22 0:27 /docker/abc /room ro - cgroup cgroup rw,memory\n",
                      "5:cpu:/other\n4:memory:/docker/abc/job\n0::/\n",
                      {{"room/memory.limit_in_bytes", "5000000\n"},
                       {"room/job/memory.limit_in_bytes", "9223372036854771712\n"}}),
            5000000);
}

TEST(HostMemory, IsWhatIsInstalledWithoutATighterLimit) {
  const size_t installed = read_from(host_memory_bytes, "", "", {});
  EXPECT_GT(installed, 1 << 28);
  for (const char* contents : {"max", "", "-5", "1000000000000000", "99999999999999999999999"}) {
    EXPECT_EQ(read_from(host_memory_bytes, unified, "0::/\n", {{"groups/memory.max", contents}}), installed)
        << contents;
  }
}

#ifdef __linux__
TEST(CpuAllowance, FollowsTheAffinity) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(cpu_allowance(), 1);
  }).join();
}
#endif

}  // namespace
}  // namespace gatefuse
