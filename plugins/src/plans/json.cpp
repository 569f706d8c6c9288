#include "plans/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>

namespace deploycc {

Json::Json(std::shared_ptr<const nlohmann::json> value, std::string place)
    : value_(std::move(value)), place_(std::move(place)) {}

Json Json::parse(std::string_view document) {
    // The parser's own message is not used, because it quotes the last token, which may be a whole kernel.
    auto value = nlohmann::json::parse(document.begin(), document.end(), nullptr, /*allow_exceptions=*/false);
    if (value.is_discarded()) throw Malformed("it is cut off or is not JSON");
    return {std::make_shared<const nlohmann::json>(std::move(value)), ""};
}

void Json::must(const std::string& rule) const {
    throw Malformed(text(place_.empty() ? "it" : place_, " must ", rule));
}

Json Json::child(const nlohmann::json& value, const std::string& step) const {
    return {{value_, &value}, place_.empty() ? step : place_ + "." + step};
}

bool Json::has(const char* key) const {
    const auto found = value_->find(key);
    return found != value_->end() && !found->is_null();
}

Json Json::operator[](const char* key) const {
    if (!has(key)) must(text("have the field ", key));
    return child(*value_->find(key), key);
}

std::vector<std::pair<std::string, Json>> Json::members() const {
    if (!is_object()) must("be an object");
    std::vector<std::pair<std::string, Json>> members;
    for (const auto& member : value_->items()) members.emplace_back(member.key(), child(member.value(), member.key()));
    return members;
}

std::vector<Json> Json::items(std::size_t least, std::size_t most) const {
    if (!is_array()) must("be a list");
    if (value_->size() < least) must(text("have at least ", least, " items"));
    if (value_->size() > most) must(text("have at most ", most, " items"));
    std::vector<Json> items;
    for (const auto& item : *value_) items.push_back(child(item, std::to_string(items.size())));
    return items;
}

bool Json::is_array() const { return value_->is_array(); }
bool Json::is_object() const { return value_->is_object(); }
bool Json::is_string() const { return value_->is_string(); }

bool Json::boolean() const {
    if (!value_->is_boolean()) must("be true or false");
    return value_->get<bool>();
}

int Json::integer(int least, int most) const { return static_cast<int>(wide_integer(least, most)); }

std::int64_t Json::wide_integer(std::int64_t least, std::int64_t most) const {
    if (value_->is_number_integer()) {
        const auto value = value_->get<std::int64_t>();
        const bool wrapped = value_->is_number_unsigned() && value < 0;
        if (!wrapped && least <= value && value <= most) return value;
    }
    must(text("be an integer from ", least, " to ", most));
}

std::string Json::string() const {
    if (!is_string()) must("be a string");
    return value_->get<std::string>();
}

int Json::position_in(std::initializer_list<const char*> names) const {
    const auto found = std::find(names.begin(), names.end(), string());
    if (found == names.end()) must("be one of " + joined(names));
    return static_cast<int>(found - names.begin());
}

}  // namespace deploycc
