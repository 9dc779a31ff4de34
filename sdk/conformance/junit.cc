#include "sdk/conformance/junit.h"

namespace tenon::conformance {
namespace {

std::string Escaped(const std::string& text) {
  std::string escaped;
  for (const unsigned char c : text) {
    // A driver's message may hold anything, and XML takes neither control bytes nor bad UTF-8.
    if (c > '~' || (c < ' ' && c != '\n')) {
      escaped += '?';
    } else if (c == '<' || c == '>' || c == '&' || c == '"' || c == '\n') {
      escaped += Join("&#", int{c}, ";");
    } else {
      escaped += c;
    }
  }
  return escaped;
}

}  // namespace

void WriteJunit(std::ostream& xml, const std::string& driver,
                const std::vector<Outcome>& outcomes) {
  xml << "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\""
      << Escaped(driver) << "\" tests=\"" << outcomes.size() << "\" failures=\""
      << Count(outcomes, Verdict::kFailed) << "\" errors=\"0\" skipped=\""
      << Count(outcomes, Verdict::kAbsent) << "\">\n";
  for (const auto& [name, verdict, detail, seconds] : outcomes) {
    const size_t dot = name.find('.');
    xml << "  <testcase classname=\"" << name.substr(0, dot) << "\" name=\"" << name.substr(dot + 1)
        << "\" time=\"" << std::to_string(seconds) << "\">";
    if (verdict != Verdict::kPassed) {
      xml << (verdict == Verdict::kFailed ? "<failure" : "<skipped") << " message=\""
          << Escaped(detail) << "\"/>";
    }
    xml << "</testcase>\n";
  }
  xml << "</testsuite>\n</testsuites>\n" << std::flush;
}

}  // namespace tenon::conformance
