<?xml version="1.0" encoding="UTF-8"?>
<!-- A made-up character, which loads in Path of Building 2, version 0.3.0. -->
<PathOfBuilding2>
	<Build level="40" className="Ranger" ascendClassName="Deadeye" mainSocketGroup="2" targetVersion="0_1" characterLevelAutoMode="false">
		<PlayerStat stat="Life" value="733"/>
		<PlayerStat stat="TotalDPS" value="3.084240796875"/>
		<PlayerStat stat="TotalEHP" value="691.40816741784"/>
		<PlayerStat stat="FireResist" value="1"/>
		<PlayerStat stat="ColdResist" value="-22"/>
		<PlayerStat stat="LightningResist" value="-12"/>
	</Build>
	<Skills activeSkillSet="2">
		<SkillSet id="1" title="Levelling">
			<Skill enabled="true">
				<Gem nameSpec="Ice Shot" level="3" quality="0" enabled="true"/>
			</Skill>
		</SkillSet>
		<SkillSet id="2" title="Bosses">
			<Skill enabled="false">
				<Gem nameSpec="Herald of Ice" level="9" quality="0" enabled="true"/>
			</Skill>
			<Skill enabled="true">
				<Gem nameSpec="Lightning Arrow" level="9" quality="20" enabled="true"/>
				<Gem nameSpec="Martial Tempo" level="1" quality="0" enabled="false"/>
			</Skill>
		</SkillSet>
	</Skills>
	<Tree activeSpec="2">
		<Spec title="Levelling" treeVersion="0_1" classId="0" ascendClassId="0" nodes="13828"/>
		<Spec title="Bosses" treeVersion="0_1" classId="0" ascendClassId="1" nodes="13828,1140,15507,48401,35987,61312,21280,28050,63888,35901,34015,11825,54984,60735,10909,16489,48568,26786,42250,16484,25100,3987,30">
			<Sockets>
				<Socket nodeId="60735" itemId="4"/>
				<Socket nodeId="59740" itemId="0"/>
			</Sockets>
		</Spec>
	</Tree>
	<Config activeConfigSet="2">
		<ConfigSet id="1">
			<Input name="enemyLevel" number="20"/>
		</ConfigSet>
		<ConfigSet id="2">
			<Input name="enemyLevel" number="45"/>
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
Item Level: 45
Implicits: 1
{enchant}+12% to Fire Resistance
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
		<Item id="5">
			Rarity: RARE
Kiln Coat
Leather Vest
Item Level: 45
Implicits: 0
{range:0.25}+(80-99) to maximum Life
+29% to Fire Resistance
+28% to Lightning Resistance
		</Item>
		<ItemSet id="1" title="Levelling">
			<Slot name="Helmet" itemId="3"/>
		</ItemSet>
		<ItemSet id="2" title="Bosses" useSecondWeaponSet="false">
			<Slot name="Weapon 1" itemId="2"/>
			<Slot name="Helmet" itemId="1"/>
			<Slot name="Body Armour" itemId="5"/>
			<Slot name="Ring 1" itemId="0"/>
		</ItemSet>
	</Items>
</PathOfBuilding2>
