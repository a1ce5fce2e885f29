-- What the advisor asks of Path of Building 2. Each function returns plain tables.

local bridge = {}
local loaded -- The XML of the build that the engine holds.

-- Lua reaches the network only through native code, Python or another program. All are removed.
-- Files are read-only, because the engine saves builds and settings into its own folder.
local function confine()
  local function refuse() return nil, "not allowed in the build advisor" end
  python, package.loaded.python = nil, nil
  package.preload.ffi, package.loaded.ffi = nil, nil
  package.loadlib, package.loaders[4], package.loaders[3] = refuse, nil, nil
  os.execute, os.remove, os.rename, os.tmpname = refuse, refuse, refuse, refuse
  io.popen, io.output = refuse, refuse
  local open = io.open
  function io.open(path, mode)
    -- The file first.run would make the engine update itself.
    if path == "first.run" or (mode or "r"):find("[wa+]") then return refuse() end
    return open(path, mode)
  end
end

-- The engine reports a failure in a dialog, and carries on.
local function raiseDialog()
  if launch and launch.promptMsg then error(launch.promptMsg, 0) end
  local popup = main and main.popups and main.popups[1]
  if popup then error("It opened the dialog '" .. tostring(popup.title) .. "'.", 0) end
end

local function copy(list)
  local result = {}
  for at, value in ipairs(list or {}) do result[at] = value end
  return result
end

local function keys(set)
  local result = {}
  for key, value in pairs(set or {}) do
    if value then table.insert(result, key) end
  end
  table.sort(result)
  return result
end

local function lines(text)
  local result = {}
  for line in (text or ""):gmatch("[^\n]+") do table.insert(result, line) end
  return result
end

-- The mod lines of an item's selected variants.
local function modLines(item, list)
  local result = {}
  for _, mod in ipairs(list or {}) do
    if item:CheckModLineVariant(mod) then table.insert(result, mod) end
  end
  return result
end

function bridge.start()
  confine()
  jit.off() -- Compiled traces keep old builds in memory, and make each load slower than the last.
  arg = {}
  package.path = "./?.lua;../runtime/lua/?.lua;../runtime/lua/?/init.lua"
  -- The engine uses this native module only to lay out text, which nobody sees here.
  package.preload["lua-utf8"] = function() return string end
  dofile("HeadlessWrapper.lua")
  raiseDialog()
  assert(build and loadBuildFromXML, "HeadlessWrapper.lua did not set up a build.")
  main.disableDevAutoSave = true
  while main.uniqueDB.loading do
    runCallback("OnFrame")
    raiseDialog()
  end
  return true
end

-- The size of the heap in MiB. Garbage is collected first if that size is over the limit.
function bridge.heap(limit)
  if collectgarbage("count") / 1024 > limit then collectgarbage() end
  return collectgarbage("count") / 1024
end

local function recompute()
  build.viewMode = "NONE" -- No tab is drawn.
  build.buildFlag = true
  runCallback("OnFrame")
  raiseDialog()
end

local function load(xml)
  if xml == loaded then return end
  loaded = nil
  local previous = build.calcsTab
  loadBuildFromXML(xml, "advisor")
  if not build.targetVersion then
    error("Its targetVersion is missing or is another game version. " ..
      "Open it in Path of Building, convert it, and export it again.", 0)
  end
  raiseDialog()
  -- A load that gives up leaves the previous build's results in place.
  if build.calcsTab == previous or not build.calcsTab.mainOutput then
    error("It computed no stats for it.", 0)
  end
  recompute()
  loaded = xml
end

local function rolled(item, list)
  local result = {}
  for _, mod in ipairs(modLines(item, list)) do
    local text = mod.line
    if text:find("%(%-?[%d.]+%-%-?[%d.]+%)") then
      text = itemLib.applyRange(text, mod.range or 0.5, mod.valueScalar, mod.corruptedRange)
    end
    local counted = not mod.extra and #(mod.modList or {}) > 0
    for _, line in ipairs(lines(text)) do
      table.insert(result, { text = line, counted = counted })
    end
  end
  return result
end

-- The stats as the engine would save them, the items and nodes in use, and any unknown gems.
function bridge.compute(xml, reload)
  if reload then loaded = nil end
  load(xml)
  local items, unknownGems = {}, {}
  for name, slot in pairs(build.itemsTab.slots) do
    local item = build.itemsTab.items[slot.selItemId]
    if item then
      table.insert(items, {
        slot = name,
        base = item.baseName,
        rarity = item.rarity,
        level = item.itemLevel,
        fits = build.itemsTab:IsItemValidForSlot(item, name) and true or false,
        active = slot.active and true or false,
        implicits = rolled(item, item.implicitModLines),
        mods = rolled(item, item.explicitModLines),
      })
    end
  end
  for _, group in ipairs(build.skillsTab.socketGroupList) do
    for _, gem in ipairs(group.gemList) do
      if not (gem.gemData or gem.grantedEffect) then
        table.insert(unknownGems, gem.nameSpec or "")
      end
    end
  end
  -- Saving the whole build would rewrite its items, and so could change later results.
  local stats = { elem = "Build" }
  build:Save(stats)
  return {
    stats = common.xml.ComposeXML({ elem = "PathOfBuilding2", stats }),
    items = items,
    nodes = keys(build.spec.allocNodes),
    unknown_gems = unknownGems,
  }
end

local function parseItem(raw)
  -- Later versions have each constructor as a method with the name of its class.
  local item = new("Item")
  item = item.Item and item:Item("") or new("Item", "")
  item:ParseRaw(raw) -- As when a build is loaded.
  return item
end

-- Equips one item, or empties the slot, which is many times quicker than loading the `edited` XML.
-- If the item does not fit, nothing changes, and the result has the base that it was read as.
function bridge.equip(xml, edited, slot, raw)
  load(xml)
  local tab, item = build.itemsTab, raw and parseItem(raw)
  if item and not (item.base and tab.slots[slot] and tab:IsItemValidForSlot(item, slot)) then
    return { refused = item.baseName or "" }
  end
  local groups = copy(build.skillsTab.socketGroupList)
  loaded = nil
  if item then
    item:BuildModList()
    tab:AddItem(item, true)
  end
  tab.slots[slot]:SetSelItemId(item and item.id or 0)
  recompute()
  -- The main skill is a position in a list, to which items add the skills that they grant.
  -- If that may have changed which skill it is, only a whole load is sure to agree with the XML.
  local now, at = build.skillsTab.socketGroupList, build.mainSocketGroup
  local granted = false
  for _, list in ipairs({ groups, now }) do
    for _, group in ipairs(list) do granted = granted or group.source ~= nil end
  end
  local steady = at == tonumber(edited:match('mainSocketGroup="(%d+)"'))
  for before = 1, at do
    steady = steady and now[before] ~= nil and now[before] == groups[before]
  end
  if steady or not granted then loaded = edited end
  return bridge.compute(edited)
end

-- The allocated nodes, those within `radius` steps, and all of the build's ascendancy.
function bridge.passives(xml, radius)
  load(xml)
  local result = {}
  for id, node in pairs(build.spec.nodes) do
    local wanted
    if node.ascendancyName then
      wanted = node.ascendancyName == build.spec.curAscendClassName
    else
      wanted = node.pathDist and node.pathDist <= radius
    end
    if (node.alloc or wanted) and node.type ~= "OnlyImage" and not node.type:find("Start$") then
      table.insert(result, {
        id = id,
        name = node.dn,
        kind = node.type,
        stats = copy(node.sd),
        allocated = node.alloc and true or false,
        steps = node.pathDist,
        ascendancy = node.ascendancyName,
        weapon_set = node.allocMode,
      })
    end
  end
  return result
end

local function gems()
  local result = {}
  for _, gem in pairs(data.gems) do
    table.insert(result, {
      name = gem.name,
      support = gem.grantedEffect.support and true or false,
      kind = gem.gemType,
      tags = gem.tagString,
      tier = gem.Tier,
      description = gem.grantedEffect.description,
    })
  end
  return result
end

local function uniques()
  local result = {}
  for _, item in pairs(main.uniqueDB.list) do
    local function texts(list)
      local found = {}
      for at, mod in ipairs(modLines(item, list)) do found[at] = mod.line end
      return lines(table.concat(found, "\n"))
    end
    table.insert(result, {
      name = item.title or item.name,
      base = item.baseName,
      level = item.requirements.level,
      implicits = texts(item.implicitModLines),
      mods = texts(item.explicitModLines),
    })
  end
  return result
end

local function bases()
  local result = {}
  for name, base in pairs(data.itemBases) do
    local numbers = {}
    for _, part in ipairs({ "armour", "weapon", "flask", "charm" }) do
      for key, value in pairs(base[part] or {}) do
        if type(value) == "number" then table.insert(numbers, key .. " " .. value) end
      end
    end
    table.sort(numbers)
    table.insert(result, {
      name = name,
      kind = base.category or base.type, -- Later versions have no category.
      level = base.req and base.req.level,
      tags = keys(base.tags),
      implicits = lines(base.implicit),
      properties = numbers,
      effects = copy(base.charm and base.charm.buff),
      hidden = base.hidden and true or false,
    })
  end
  return result
end

local function runes()
  local result = {}
  for name, slots in pairs(data.itemMods.Runes) do
    for slot, bonus in pairs(slots) do
      if type(bonus) == "table" then
        table.insert(result, { name = name, slot = slot, mods = copy(bonus) })
      end
    end
  end
  return result
end

local function affixes()
  local result = {}
  for _, pool in ipairs({ "Item", "Jewel", "Flask", "Charm" }) do
    for _, mod in pairs(data.itemMods[pool] or {}) do
      if mod.type == "Prefix" or mod.type == "Suffix" then
        table.insert(result, {
          pool = pool,
          kind = mod.type,
          name = mod.affix,
          group = mod.group,
          level = mod.level,
          lines = copy(mod),
          tags = copy(mod.modTags),
          base_tags = copy(mod.weightKey),
          weights = copy(mod.weightVal),
        })
      end
    end
  end
  return result
end

function bridge.catalog()
  return {
    version = tostring(launch.versionNumber),
    gems = gems(),
    uniques = uniques(),
    bases = bases(),
    runes = runes(),
    affixes = affixes(),
  }
end

return bridge
