-- A stand-in for Path of Building's HeadlessWrapper.lua. Its rules and its data are made up.
-- Lua in a build's <Notes> runs while the build loads, so that a test can make it misbehave.
print("The real one prints too, and this must not reach the protocol.")

launch = { versionNumber = "stand-in" }
main = { popups = {}, uniqueDB = { list = {}, loading = true } }
build = {}
itemLib = { applyRange = function(line) return line end }

local function base(kind, tag, implicit, more)
  local result = more or {}
  result[LATER_VERSION and "type" or "category"] = kind
  result.tags, result.implicit, result.req = { [tag] = true, default = true }, implicit, { level = 5 }
  return result
end

local function affix(kind, name, level, group, tag, ...)
  return { type = kind, affix = name, level = level, group = group, modTags = { group },
    weightKey = { tag, "default" }, weightVal = { 1, 0 }, ... }
end

local function gem(name, support, tags)
  return { name = name, tagString = tags, grantedEffect = { support = support, description = "Made up." } }
end

data = {
  gems = { gem("Sleet", false, "Cold, Spell"), gem("Colder", true, "Cold") },
  itemBases = {
    ["Frost Ring"] = base("Ring", "ring", "+(10-20)% to Cold Resistance"),
    ["Felt Cap"] = base("Helmet", "armour"),
    ["Warm Charm"] = base("Charm", "flask", "Used when cold", { charm = { buff = { "Warms" } } }),
  },
  itemMods = {
    Runes = { ["Snow Rune"] = { weapon = { "Adds snow" }, armour = { "+3% to Cold Resistance" } } },
    Item = {
      affix("Suffix", "of Wool", 1, "cold", "default", "+(1-10)% to Cold Resistance"),
      affix("Suffix", "of Down", 20, "cold", "default", "+(11-21)% to Cold Resistance"),
      affix("Suffix", "of Fur", 40, "cold", "default", "+(22-30)% to Cold Resistance"),
      affix("Suffix", "of Hearths", 80, "cold", "ring", "+(31-40)% to Cold Resistance"),
      affix("Prefix", "Hale", 1, "life", "armour", "+(60-70) to maximum Life"),
      affix("Prefix", "Padded", 1, "life", "armour", "(5-9)% increased Armour", "+(60-64) to maximum Life"),
    },
  },
}
for number = 1, 25 do table.insert(data.gems, gem("Filler " .. number, false, "Attack")) end

local Item = {}
Item.__index = Item
function Item:BuildModList() end
function Item:CheckModLineVariant() return true end
function Item:ParseRaw(raw)
  self.implicitModLines, self.explicitModLines, self.requirements = {}, {}, { level = 30 }
  self.rarity, self.title = raw:match("Rarity: (%a+)%s+([^\n]+)")
  self.itemLevel = tonumber(raw:match("Item Level: (%d+)"))
  local head, implicits, mods = raw:match("(.*)Implicits: (%d+)(.*)")
  for line in head:gmatch("[^\n]+") do
    if data.itemBases[line] then self.baseName, self.base = line, data.itemBases[line] end
  end
  for line in mods:gmatch("%s*([^\n]*%S)") do
    local list = #self.implicitModLines < tonumber(implicits) and "implicitModLines" or "explicitModLines"
    table.insert(self[list], { line = line, modList = line:find("%d") and { true } or {} })
  end
  return self
end

if LATER_VERSION then
  function Item:Item(raw)
    self.constructed = raw ~= nil
    return self
  end
end
function new(_, raw)
  assert(not (LATER_VERSION and raw), "new() takes only the name of a class")
  return setmetatable({ constructed = raw ~= nil }, Item)
end

local function parse(raw) return setmetatable({}, Item):ParseRaw(raw) end

function runCallback()
  if main.uniqueDB.loading then
    main.uniqueDB = { list = { parse("Rarity: UNIQUE\nIcicle\nFrost Ring\nImplicits: 0\n+9 to Spirit") } }
  elseif build.buildFlag then
    local cold = 0
    for _, slot in pairs(build.itemsTab.slots) do
      local item = build.itemsTab.items[slot.selItemId]
      for _, list in ipairs(item and { item.implicitModLines, item.explicitModLines } or {}) do
        for _, mod in ipairs(list) do cold = cold + (mod.line:match("(%d+)%% to Cold Res") or 0) end
      end
    end
    build.calcsTab.mainOutput, build.buildFlag = { ColdResist = cold }, false
  end
end

function build:Save(node) node.cold = self.calcsTab.mainOutput.ColdResist end
common = { xml = {} }
function common.xml.ComposeXML(root)
  return ('<PathOfBuilding2><Build level="40" className="Ranger"><PlayerStat stat="ColdResist" value="%d"/>' ..
    '<PlayerStat stat="Loads" value="%d"/></Build></PathOfBuilding2>'):format(root[1].cold, LOADS)
end

local function node(name, kind, steps, ascendancy, ...)
  return { dn = name, type = kind, alloc = steps == 0, pathDist = steps, ascendancyName = ascendancy, sd = { ... } }
end

LOADS = 0
function loadBuildFromXML(xml)
  LOADS = LOADS + 1
  build.targetVersion = xml:match('targetVersion="(.-)"')
  -- Like the real one, it gives up without an error, and keeps the previous build.
  if not build.targetVersion or assert(loadstring(xml:match("<Notes>(.-)</Notes>") or ""))() then return end
  local tab = { items = {}, slots = {} }
  function tab:IsItemValidForSlot(item, slot) return slot:find(item.base.category or item.base.type) end
  function tab:AddItem(item)
    assert(item.constructed, "The item's constructor did not run.")
    item.id = {}
    self.items[item.id] = item
  end
  for id, raw in xml:gmatch('<Item id="(%d+)"[^>]*>([^<]*)') do
    local item = parse(raw)
    tab.items[id] = item.base and item
  end
  for _, name in ipairs({ "Helmet", "Ring 1", "Ring 2", "Charm 1" }) do
    tab.slots[name] = {
      selItemId = xml:match('.*<Slot name="' .. name .. '" itemId="(%d+)"') or 0,
      SetSelItemId = function(self, id) self.selItemId = id end,
    }
  end
  build.itemsTab, build.calcsTab, build.mainSocketGroup = tab, { mainOutput = {} }, 1
  build.skillsTab = { socketGroupList = { { gemList = { { nameSpec = "Unheard Of" } } } } }
  build.spec = { curAscendClassName = "Scout", allocNodes = { [30] = true }, nodes = {
    node("Start", "ClassStart", 0),
    node("Nimble", "Normal", 0, nil, "10% increased Evasion", "2% more Evasion per 5 Rage"),
    node("Swift", "Notable", 0, nil, "15% increased Evasion", "2% more Evasion per 5 Rage", "+5 to Spirit"),
    node("Stoic", "Keystone", 0, nil, "Cannot flinch"),
    node("Near", "Normal", 3, nil, "8% increased Evasion"),
    node("Far", "Normal", 4, nil, "9% increased Evasion"),
    node("Tracker", "Notable", 0, "Scout", "Sees tracks"),
    node("Trapper", "Notable", 2, "Scout", "Sets traps"),
    node("Smith", "Notable", 1000, "Other", "Forges"),
    node("Art of Snow", "Mastery", 0, nil, "Likes snow"),
    [60735] = node("Socket", "Socket", 0),
  } }
end
