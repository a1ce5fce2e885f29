<?xml version="1.0" encoding="UTF-8"?>
<!-- A made-up build in the format of Path of Building 2. Its items, ids and numbers are not game data. -->
<PathOfBuilding2>
	<Build level="72" className="Ranger" ascendClassName="Deadeye" mainSocketGroup="2">
		<PlayerStat stat="Life" value="1840"/>
		<PlayerStat stat="TotalDPS" value="21450.5"/>
		<PlayerStat stat="TotalEHP" value="9120"/>
		<PlayerStat stat="FireResist" value="75"/>
		<PlayerStat stat="ColdResist" value="41"/>
	</Build>
	<Skills activeSkillSet="2">
		<SkillSet id="1" title="Levelling">
			<Skill enabled="true">
				<Gem nameSpec="Practice Shot" level="3" quality="0" enabled="true"/>
			</Skill>
		</SkillSet>
		<SkillSet id="2" title="Maps">
			<Skill enabled="false">
				<Gem nameSpec="Paper Ward" level="9" quality="0" enabled="true"/>
			</Skill>
			<Skill enabled="true">
				<Gem nameSpec="Thistle Volley" level="16" quality="20" enabled="true"/>
				<Gem nameSpec="Long Draw" level="1" quality="0" enabled="false"/>
			</Skill>
		</SkillSet>
	</Skills>
	<Tree activeSpec="2">
		<Spec title="Levelling" nodes="101"/>
		<Spec title="Maps" nodes="101,102,103,205">
			<Sockets>
				<Socket nodeId="205" itemId="4"/>
				<Socket nodeId="206" itemId="0"/>
			</Sockets>
		</Spec>
	</Tree>
	<Config activeConfigSet="2">
		<ConfigSet id="1">
			<Input name="enemyLevel" number="20"/>
		</ConfigSet>
		<ConfigSet id="2">
			<Input name="enemyLevel" number="80"/>
			<Input name="useFrenzyCharges" boolean="true"/>
			<Input name="customMods" string="+10 to Dexterity
+5 to Spirit"/>
		</ConfigSet>
	</Config>
	<Items activeItemSet="2">
		<Item id="1">
			Rarity: RARE
Heron&apos;s Café Visor
Felt Cap
Evasion: 210
Implicits: 1
{enchant}{rune}+12% to Fire Resistance
+64 to maximum Life
+18% to Cold Resistance
			<ModRange id="1" range="0.5"/>
		</Item>
		<Item id="2">
			Rarity: MAGIC
Keen Shortbow of the Marsh
Quality: 10
Implicits: 0
45% increased Physical Damage
		</Item>
		<Item id="3">
			Rarity: NORMAL
Felt Cap
Implicits: 0
		</Item>
		<Item id="4" variant="2">
			Rarity: UNIQUE
Two Moods
Emerald
Variant: Calm
Variant: Cross
Selected Variant: 2
Implicits: 0
{variant:1}10% increased Evasion Rating
{variant:2}4% increased Attack Speed
		</Item>
		<ItemSet id="1" title="Levelling">
			<Slot name="Helmet" itemId="3"/>
		</ItemSet>
		<ItemSet id="2" title="Maps" useSecondWeaponSet="false">
			<Slot name="Weapon 1" itemId="2"/>
			<Slot name="Helmet" itemId="1"/>
			<Slot name="Ring 1" itemId="0"/>
		</ItemSet>
	</Items>
</PathOfBuilding2>
